"""The asynchronous calls that a rank has yet to wait for, and the memory that they use."""

import itertools
import threading
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.messages import Place, Raced
from distrepro.ranks.worker.watching import c10d
from distrepro.ranks.worker.watching.races.operators import Touch
from distrepro.ranks.worker.watching.races.regions import Region, plain_tensors, region_of, storage_key

__builtins__ = unmocked.BUILTINS


@dataclass(frozen=True, eq=False)
class Use:
    tensor: Any
    storage: int
    region: Region
    verb: Literal["read", "wrote", "freed"]
    text: str  # such as float32[4]

    @property
    def writes(self) -> bool:
        return self.verb != "read"

    def covers_the_same_as(self, other: "Use") -> bool:
        mine, theirs = self.region, other.region
        return (self.storage, mine.start, mine.end) == (other.storage, theirs.start, theirs.end)


def uses_of(torch: Any, touches: Iterable[Touch], storages: Container[int] | None = None) -> list[Use]:
    """With `storages`, only the uses of those."""
    uses = []
    with torch._C.DisableTorchFunction():
        for argument, writes in touches:
            for tensor in plain_tensors(torch, argument):
                key = storage_key(tensor)
                if storages is None or key in storages:
                    text = c10d.tensor_text(tensor)
                    uses.append(Use(tensor, key, region_of(tensor), "wrote" if writes else "read", text))
    return uses


@dataclass(eq=False)
class PendingCall:
    place: Place
    uses: Sequence[Use]
    queue: object  # its group, where NCCL would run it in order; None for a send or a receive
    number: int = field(default_factory=itertools.count().__next__)
    overtaken_by: Place | None = None  # a later call in its queue, which the rank has waited for
    is_open: bool = False
    handle: object = None  # held, so that it is still known when C++ gives it back
    may_end_unseen: bool = False  # a callback may tell the rank, in a way that we cannot see
    suspicion: Raced | None = None  # the first use after that; it counts if the rank then waits after all


class PendingCalls:
    """Any thread may wait."""

    def __init__(self, overlap: Callable[[Region, Region], bool], report: Callable[[Raced], None]) -> None:
        self._overlap, self._report = overlap, report
        self._lock = threading.RLock()
        self._open: dict[PendingCall, None] = {}
        self.by_storage: dict[int, dict[PendingCall, list[Use]]] = {}

    def begin(self, pending: PendingCall) -> None:
        with self._lock:
            self._open[pending] = None
            pending.is_open = True
            for use in pending.uses:
                self.by_storage.setdefault(use.storage, {}).setdefault(pending, []).append(use)

    def finish(self, pending: PendingCall) -> None:
        """The rank has waited for it."""
        if pending.suspicion:
            self._report(pending.suspicion)
        with self._lock:
            self.forget(pending)
            earlier = itertools.takewhile(lambda other: other.number < pending.number, self._open)
            for other in [
                each for each in earlier if pending.queue is not None and each.queue is pending.queue
            ]:
                if pending.place.name == "barrier":  # gloo's, too, waits for the group's earlier collectives
                    self.forget(other)
                other.overtaken_by = other.overtaken_by or pending.place

    def forget(self, pending: PendingCall) -> None:
        with self._lock:
            if pending.is_open:
                del self._open[pending]
                for storage in {use.storage for use in pending.uses}:
                    del self.by_storage[storage][pending]
                    if not self.by_storage[storage]:
                        del self.by_storage[storage]
                pending.is_open, pending.uses, pending.handle = False, (), None

    def uses_of_storage(self, storage: int) -> list[Use]:
        with self._lock:
            return [use for uses in self.by_storage.get(storage, {}).values() for use in uses]

    def clashing_with(self, use: Use) -> list[PendingCall]:
        """Oldest first. Two reads do not clash."""
        with self._lock:
            return [
                pending
                for pending, held in self.by_storage.get(use.storage, {}).items()
                if any(
                    (use.writes or each.writes) and self._overlap(use.region, each.region) for each in held
                )
            ]

    def unfinished(self) -> list[PendingCall]:
        with self._lock:
            return list(self._open)

    def clear(self) -> None:
        for pending in self.unfinished():
            self.forget(pending)
