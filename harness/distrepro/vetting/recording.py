"""One run's notes, arranged for the judges."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol, TypeVar

from distrepro.grouping import grouped
from distrepro.ranks.worker.messages import Note
from distrepro.vetting import notes
from distrepro.vetting.plan import Plan

Kind = TypeVar("Kind", bound=Note)
# At the time limit a run is "slow" if its collectives went on, and else "silent". "stuck" is a deadlock.
Ending = Literal["whole", "stopped", "slow", "silent", "stuck", "crashed", "out of memory"]


@dataclass
class Pass:
    """One rank's pass over a loader."""

    start: notes.PassStarted
    dataset: notes.Dataset | None
    trains: bool = False
    spans_steps: bool = False  # a step comes between two of its forward passes
    end: notes.PassEnded | None = None
    batches: list[notes.Batch] = field(default_factory=list)
    forwards: list[notes.Forward] = field(default_factory=list)
    optimizers: set[int] = field(default_factory=set)  # that have stepped during it

    @property
    def indices(self) -> Sequence[Sequence[int]] | None:
        return self.end.indices if self.end else None

    @cached_property
    def order(self) -> list[int]:
        return [index for batch in self.indices or () for index in batch]

    @property
    def rows(self) -> Sequence[int]:
        """A hash of each sample that it reads, as far as the dataset was read."""
        known = self.dataset.rows if self.dataset else ()
        if self.dataset and self.dataset.is_stream:
            return known
        return [known[index] for index in self.order if 0 <= index < len(known)]

    @property
    def samples(self) -> int | None:
        """If it were not cut."""
        if self.dataset and self.dataset.is_stream:
            return self.dataset.size
        return None if self.indices is None else len(self.order)

    @property
    def length(self) -> int | None:
        """In batches, if it were not cut."""
        if self.end and self.end.how == "exhausted":
            return len(self.batches)
        if self.dataset and self.dataset.is_stream:
            return self.dataset.batches
        return self.start.batches if self.indices is None else len(self.indices)

    @property
    def is_peek(self) -> bool:
        """As with `next(iter(loader))`, for which accelerate fetches two batches."""
        return len(self.batches) <= 2 and (self.end is None or self.end.how == "left")

    @property
    def is_sliced(self) -> bool:
        """The model gets only part of a batch at a time."""
        return bool(self.indices and self.forwards and len(self.forwards[0].rows) < len(self.indices[0]))

    @property
    def was_cut(self) -> bool:
        return bool(self.end and self.end.how == "cut")


@dataclass(frozen=True)
class Call:
    """A rank's side of the first collectives that do not pair up."""

    text: str
    note: notes.Collective


@dataclass(frozen=True)
class Recording:
    plan: Plan
    said: Sequence[Sequence[Note]]  # by rank, in the order that they were made
    ending: Ending = "whole"
    output: str = ""  # rank 0's
    failure: str = ""
    unpaired: Sequence[Call | None] = ()  # by rank, where the ranks are stuck

    @property
    def ranks(self) -> range:
        return range(len(self.said))

    @property
    def ran_through(self) -> bool:
        return self.ending in ("whole", "stopped")

    @property
    def has_group(self) -> bool:
        """Each rank has joined one of all the ranks."""
        return all(notes.Joined(len(self.said)) in own for own in self.said)

    def of(self, kind: type[Kind], rank: int = 0) -> list[Kind]:
        return [note for note in self.said[rank] if isinstance(note, kind)]

    @property
    def step_count(self) -> int:
        return max((len(self.steps(each.optimizer)) for each in self.of(notes.Trained)), default=0)

    @property
    def was_cut(self) -> bool:
        return any(each.was_cut for rank in self.ranks for each in self.passes[rank])

    def steps(self, optimizer: int) -> list[tuple[notes.Step, ...]]:
        """Each step that all ranks have made, with each rank's note."""
        own = (
            [each for each in self.of(notes.Step, rank) if each.optimizer == optimizer] for rank in self.ranks
        )
        return list(zip(*own, strict=False))

    def by_step(self, kind: type[Kind], optimizer: int) -> list[list[Kind]]:
        """Rank 0's notes that lead up to each step."""
        found: list[list[Kind]] = [[]]
        for note in self.said[0]:
            if isinstance(note, kind):
                found[-1].append(note)
            elif isinstance(note, notes.Step) and note.optimizer == optimizer:
                found.append([])
        return found[:-1]

    def steps_before(self, own: Pass) -> int:
        """Those of the optimizer that has made the most, as a plan counts them."""
        earlier = self.said[0][: self.said[0].index(own.start)]
        made = Counter(each.optimizer for each in earlier if isinstance(each, notes.Step))
        return max(made.values(), default=0)

    def weights(self, optimizer: int) -> list[tuple[notes.Weights, ...]]:
        own = (
            [each for each in self.of(notes.Weights, rank) if each.optimizer == optimizer]
            for rank in self.ranks
        )
        return list(zip(*own, strict=False))

    @cached_property
    def passes(self) -> list[list[Pass]]:
        return [_passes(own) for own in self.said]

    def shared_passes(self, trains: bool) -> list[tuple[Pass, ...]]:
        """Those that every rank makes, each with every rank's part."""
        by_line = [
            grouped(
                (each for each in own if each.trains == trains and each.forwards),
                lambda each: each.start.line,
            )
            for own in self.passes
        ]
        shared = [
            parts
            for line in by_line[0]
            for parts in zip(*(own.get(line, ()) for own in by_line), strict=False)
        ]
        return sorted(shared, key=lambda parts: parts[0].start.number)

    @cached_property
    def exchanges(self) -> set[str]:
        """The script's own collectives of more than a few numbers, between a forward and a backward pass."""
        found: set[str] = set()
        waiting: set[str] = set()
        for note in self.said[0]:
            if isinstance(note, notes.Collective) and note.is_before_backward and not note.is_wrappers:
                waiting |= {note.name} if note.size > 8 and note.name != "broadcast" else set()
            elif isinstance(note, notes.Step):
                found |= waiting
            elif isinstance(note, notes.PassStarted):
                waiting = set()
        return found

    @property
    def is_model_parallel(self) -> bool:
        """Ranks compute parts of one forward pass. A gather may also serve a loss, so it does not count."""
        is_reduced = any(not name.startswith(("all_gather", "gather")) for name in self.exchanges)
        return is_reduced or any(step.is_model_parallel for step in self.of(notes.Step))


def _passes(said: Sequence[Note]) -> list[Pass]:
    datasets = {note.number: note for note in said if isinstance(note, notes.Dataset)}
    found: list[Pass] = []
    fetched: set[int] = set()  # since the last step
    stepped: set[int] = set()  # a step has come after their first forward pass
    for note in said:
        match note:
            case notes.PassStarted():
                found.append(Pass(note, datasets.get(note.dataset)))
            case notes.Batch():
                found[note.during].batches.append(note)
                fetched.add(note.during)
            case notes.Step():
                stepped |= {number for number in fetched if found[number].forwards}
                while fetched:
                    found[fetched.pop()].optimizers.add(note.optimizer)
            case notes.Forward(during=int(during)):
                found[during].forwards.append(note)
                found[during].spans_steps = during in stepped
            case notes.PassTrains():
                found[note.number].trains = True
            case notes.PassEnded():
                found[note.number].end = note
    return found


class Experiments(Protocol):
    """How a judge gets more evidence. A plan that has been run is run again only if `anew`."""

    def __call__(self, plan: Plan, purpose: str, anew: bool = False) -> Recording: ...
