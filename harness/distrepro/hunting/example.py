"""What a hunt's file is written with. This runs in the Python under test, on the standard library.

A hunt's module defines `OPTIONS`, a mapping of names to `Option`s, and `run(example)`, which every rank
calls. How `run` ends decides the example:

- It returns: the example passed.
- An assertion of the hunt's own, or an invariant, fails: a silent fault. Such faults are grouped by their
  `Complaint`, where the assertion has one as its message, and otherwise by the assertion's line.
- `NotImplementedError`, or an error that the module's regular expression `REFUSALS` finds: the framework
  refused.
- `NotOffered`: the options make no sense together, or this release lacks one.
- An error that never entered the framework, such as a `TypeError` for an argument that this release lacks:
  the hunt does not fit the release. That is counted and shown, and is no candidate.
- Any other error: a crash.

`PRELOAD` may name modules that the framework would import late, so that ranks are forked with them.
`warm_up()` may then do what is slow only the first time. It has no process group, and must change no result.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrepro.cases.model import NotOffered

Value = bool | int | float | str | None
Options = Mapping[str, Value]

# Two options that the runner reads, where a hunt has them.
RANKS = "ranks"  # an example's world size
CHECK_RACES = "check_races"  # a race is then a silent fault
WORLD_OPTIONS = frozenset({RANKS, CHECK_RACES})


@dataclass(frozen=True)
class Hunt:
    """What is known of a hunt before its file, and so its framework, is imported."""

    name: str
    package: str
    module: str
    requires: tuple[str, ...] = ()
    framework: str | None = "torch"  # whose process group its ranks start with


class Option:
    """The values to try. The first is the plainest, and an example that does not name the option has it.

    A `main` option selects the code under test: its values are drawn equally often, and shrinking keeps it.
    `chance` is how often another option leaves its first value, where the usual third is wrong. It is 0
    where this release or machine lacks the other values.
    A `setting` is one that users' configuration files decide, so `hunt --config` does not vary it.
    """

    def __init__(
        self, *values: Value, main: bool = False, chance: float | None = None, setting: bool = False
    ) -> None:
        self.values, self.main, self.chance, self.setting = values, main, chance, setting


@dataclass(frozen=True)
class Complaint:
    """An assertion's message."""

    what: str  # the same whenever this is wrong, such as "a gradient is wrong"
    figures: str = ""

    def __str__(self) -> str:
        return f"{self.what}: {self.figures}" if self.figures else self.what


class Example:
    """One rank's view of an example. Read an option only where it takes effect: that counts as trying it."""

    def __init__(
        self,
        space: Mapping[str, Option],
        options: Options,
        rank: int,
        world_size: int,
        folder: Callable[[], Path],
        on_read: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.rank, self.world_size = rank, world_size
        self._space, self._options, self._folder, self._on_read = space, options, folder, on_read
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        plainest = self._space[name].values[0]
        if name not in self.read:
            self.read.add(name)
            self._on_read(name)
        return self._options.get(name, plainest)

    @property
    def folder(self) -> Path:
        """Empty at first, and the same on every rank."""
        return self._folder()


def offered(owner: Any, name: str) -> Any:
    """An attribute that some releases lack."""
    if not hasattr(owner, name):
        raise NotOffered(f"this release has no {name}")
    return getattr(owner, name)


def call_if_offered(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """A keyword that is None is left out. The release must have all the others."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if lacking := given.keys() - inspect.signature(function).parameters.keys():
        raise NotOffered(f"this release's {function.__name__} has no {min(lacking)}")
    return function(*arguments, **given)
