"""Shrunk failures, grouped by cause."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from distrepro.hunting.example import Options
from distrepro.hunting.known.leads import Lead
from distrepro.hunting.known.recognition import Known
from distrepro.hunting.outcomes import FAILURES, ExampleOutcome
from distrepro.hunting.space import contains

_MOST_SIMILAR = 20


class TriageEnd(Enum):  # a value is what the user is told
    COMPLETE = "it was confirmed, shrunk and held against the known bugs"
    UNSTEADY = "it does not fail every time"
    SHRANK_TO_SLOW = "it could not be shrunk, since examples ran slowly"
    CUT_OFF_SHRINKING = "the hunt ended before this was shrunk and explained"
    CUT_OFF_CONFIRMING = "the hunt ended before this was confirmed"
    DID_NOT_RECUR = "it was not seen to fail again"  # it gives no candidate, unless it is of a known race

    @property
    def is_shrunk(self) -> bool:
        return self in (TriageEnd.COMPLETE, TriageEnd.UNSTEADY)


@dataclass(frozen=True)
class Candidate:
    failure: ExampleOutcome
    control: Options | None = None  # nearly the same example, which passed
    known: Known = ()  # the case or the lead that explains it, or several cases whose fixes do together
    end: TriageEnd = TriageEnd.COMPLETE
    similar: tuple[ExampleOutcome, ...] = ()  # other shrunk examples that seem to have the same cause
    examples: int = 1  # how many of the drawn examples failed so
    is_ordinary: bool = True  # in a hunt for a configuration, false if it needs an odd model or call

    @property
    def failures(self) -> tuple[ExampleOutcome, ...]:
        return (self.failure, *self.similar)

    @property
    def cases(self) -> list[str]:
        return [each.id for each in self.known if not isinstance(each, Lead)]

    @property
    def lead(self) -> Lead | None:
        return next((each for each in self.known if isinstance(each, Lead)), None)

    @property
    def is_complete(self) -> bool:
        return self.end is TriageEnd.COMPLETE

    @property
    def detail(self) -> str:
        return self.failure.detail if self.is_complete else f"{self.failure.detail} ({self.end.value})"

    def accounts_for(self, drawn: ExampleOutcome) -> bool:
        """Whether a failure is this one again, and so not worth shrinking."""
        return any(
            _look_alike(each, drawn) and (drawn.kind == "crash" or contains(drawn.options, each.options))
            for each in self.failures
        )


def with_candidate(found: Sequence[Candidate], new: Candidate) -> list[Candidate]:
    """Every group that `new` belongs to becomes one, which its worst and smallest failure stands for."""
    group = [*(each for each in found if _have_one_cause(each, new)), new]
    best = min(group, key=lambda each: (*_rank(each), len(each.failure.options)))
    others = {
        frozenset(failure.options.items()): failure
        for each in group
        for failure in each.failures
        if not contains(failure.options, best.failure.options) or not _look_alike(failure, best.failure)
    }
    similar = tuple(others.values())[:_MOST_SIMILAR]
    merged = replace(best, similar=similar, examples=sum(each.examples for each in group))
    return [*(each for each in found if each not in group), merged]


def with_repeat(found: Sequence[Candidate], drawn: ExampleOutcome) -> list[Candidate]:
    first = next((each for each in found if each.accounts_for(drawn)), None)
    return [replace(each, examples=each.examples + 1) if each is first else each for each in found]


def in_order(found: Sequence[Candidate]) -> list[Candidate]:
    """New ones first, and then by kind: silent ones first."""
    return sorted(found, key=lambda each: (bool(each.known), FAILURES.index(each.failure.kind)))


def _rank(candidate: Candidate) -> tuple[bool, bool, int, bool]:
    kind = FAILURES.index(candidate.failure.kind)
    return not candidate.is_ordinary, not candidate.known, kind, not candidate.is_complete


def _have_one_cause(old: Candidate, new: Candidate) -> bool:
    if old.known and new.known:
        return old.known == new.known
    # Of an unfinished or unsteady one it is not known whether a case explains it.
    if (old.known and new.is_complete) or (new.known and old.is_complete):
        return False
    if not (old.end.is_shrunk or new.end.is_shrunk):  # their options are mostly chance
        return _look_alike(old.failure, new.failure)
    return any(_are_neighbours(each, new.failure) for each in old.failures)


def _look_alike(first: ExampleOutcome, second: ExampleOutcome) -> bool:
    return (first.kind, first.origin) == (second.kind, second.origin)


def _are_neighbours(first: ExampleOutcome, second: ExampleOutcome) -> bool:
    """A crash names its place in the framework. Other failures look alike too easily to go by that."""
    if not _look_alike(first, second):
        return False
    one, other = first.options, second.options
    one_value_apart = one.keys() == other.keys() and len(one.items() - other.items()) == 1 < len(one)
    return first.kind == "crash" or one_value_apart or contains(one, other) or contains(other, one)
