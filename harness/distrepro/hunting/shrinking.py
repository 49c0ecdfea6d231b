"""Takes from a failing example all that its failure does not need."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from distrepro.hunting.example import Options
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.space import Space


class Shrinker:
    """`smallest` is right at every moment, so the work may be stopped."""

    def __init__(
        self, failure: ExampleOutcome, space: Space, run: Callable[[Options], ExampleOutcome]
    ) -> None:
        self.smallest = failure
        self._space, self._run = space, run
        self._tried: dict[frozenset[object], ExampleOutcome] = {}

    def shrink(self, earlier: Iterable[Collection[str]] = ()) -> None:
        """Until no option can go, nor any number be smaller. `earlier` name the options of like failures."""
        for trigger in earlier:
            if self._adopts(self._without(*(name for name in self._removable() if name not in trigger))):
                break
        before = None
        while before != self.smallest.options:
            before = self.smallest.options
            self._remove_in_runs()
            if before == self.smallest.options:
                any(map(self._adopts, self._harder_steps()))

    @property
    def passing_neighbour(self) -> Options | None:
        """An example that lacks one of the smallest's options, and was seen to pass."""
        for name in reversed(self._removable()):
            if self._kind_without(name) == "passed":
                return self._without(name)
        return None

    def _remove_in_runs(self) -> None:
        """Most options are not needed, so each success doubles how many are tried at once."""
        waiting, length = self._removable(), 1
        while waiting := [name for name in waiting if name in self.smallest.options]:
            if self._adopts(self._without(*waiting[:length])):
                length *= 2
            elif length > 1:
                length = 1
            else:
                del waiting[0]

    def _removable(self) -> list[str]:
        return self._space.removable(self.smallest.options)

    def _harder_steps(self) -> Iterator[Options]:
        options, removable = self.smallest.options, self._removable()
        # An option that another cannot do without can go only together with it.
        bound = {name for name in removable if self._kind_without(name) != "passed"}
        for pair in itertools.combinations(removable, 2):
            if bound.issuperset(pair):
                yield self._without(*pair)
        for name in removable:
            for value in self._space.smaller_values(name, options[name]):
                yield {**options, name: value}

    def _without(self, *names: str) -> Options:
        return {name: value for name, value in self.smallest.options.items() if name not in names}

    def _kind_without(self, name: str) -> str | None:
        outcome = self._tried.get(frozenset(self._without(name).items()))
        return outcome.kind if outcome else None

    def _adopts(self, options: Options) -> bool:
        key = frozenset(options.items())
        if key not in self._tried:
            self._tried[key] = self._run(options)
        if adopted := is_still_failing(self.smallest, self._tried[key]):
            self.smallest = self._tried[key]
        return adopted


def is_still_failing(before: ExampleOutcome, after: ExampleOutcome) -> bool:
    """One bug may crash with an option and be silent without, so a change to a worse symptom is followed.

    Any other change is likely to be another bug, and following it would lose this one.
    """
    if after.kind == "silent" or (before.kind, after.kind) == ("hang", "crash"):
        return True
    return (after.kind, after.origin) == (before.kind, before.origin)
