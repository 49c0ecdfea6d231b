"""The asynchronous calls that a rank has yet to wait for, and the memory that they use."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.messages import Place
from distrepro.ranks.worker.races.regions import Region

__builtins__ = unmocked.BUILTINS


@dataclass(frozen=True)
class Use:
    storage: int
    region: Region
    writes: bool
    text: str  # such as float32[4]


@dataclass(eq=False)
class Flight:
    place: Place
    uses: Sequence[Use]
    queue: object  # its group, where NCCL would run it in order; None for a send or a receive
    number: int = field(default_factory=itertools.count().__next__)
    overtaken_by: Place | None = None  # a later call in its queue, which the rank has waited for


class Flights:
    """Any thread may wait."""

    def __init__(self, overlap: Callable[[Region, Region], bool]) -> None:
        self._overlap = overlap
        self._lock = threading.RLock()
        self._by_handle: dict[int, tuple[object, Sequence[Flight]]] = {}
        self._open: dict[Flight, None] = {}
        self.by_storage: dict[int, dict[Flight, list[Use]]] = {}

    def begin(self, flight: Flight) -> None:
        with self._lock:
            self._open[flight] = None
            for use in flight.uses:
                self.by_storage.setdefault(use.storage, {}).setdefault(flight, []).append(use)

    def hand_out(self, handle: object, flights: Sequence[Flight]) -> None:
        self._by_handle[id(handle)] = (handle, flights)

    def take_back(self, handle: object) -> Sequence[Flight]:
        return self._by_handle.pop(id(handle), (None, ()))[1]

    def finish(self, flight: Flight) -> None:
        """The rank has waited for it."""
        with self._lock:
            self.forget(flight)
            earlier = itertools.takewhile(lambda other: other.number < flight.number, self._open)
            for other in [
                each for each in earlier if flight.queue is not None and each.queue is flight.queue
            ]:
                if flight.place.name == "barrier":  # gloo's, too, waits for the group's earlier collectives
                    self.forget(other)
                other.overtaken_by = other.overtaken_by or flight.place

    def forget(self, flight: Flight) -> None:
        with self._lock:
            if self._open.pop(flight, True) is None:
                for storage in {use.storage for use in flight.uses}:
                    del self.by_storage[storage][flight]
                    if not self.by_storage[storage]:
                        del self.by_storage[storage]

    def clashing_with(self, use: Use) -> list[Flight]:
        """Oldest first. Two reads do not clash."""
        with self._lock:
            return [
                flight
                for flight, held in self.by_storage.get(use.storage, {}).items()
                if any(
                    (use.writes or each.writes) and self._overlap(use.region, each.region) for each in held
                )
            ]

    def unfinished(self) -> list[Flight]:
        with self._lock:
            return list(self._open)

    def clear(self) -> None:
        with self._lock:
            self._by_handle.clear()
            self._open.clear()
            self.by_storage.clear()
