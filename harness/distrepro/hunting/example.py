"""What a hunt is written with. This runs in the Python under test, on the standard library.

A hunt is a package in `hunts/` whose `__init__.py` defines `HUNT = Hunt(...)`. Every rank calls its `run`,
and how that ends decides the example:

- It returns: the example passed.
- An assertion of the hunt's own, or an invariant, fails: a silent fault. Such faults are grouped by their
  `Complaint`, where the assertion has one as its message, and otherwise by the assertion's line.
- `NotImplementedError`, or an error that matches the hunt's `refusals`: the framework refused.
- `NotOffered`: the options make no sense together, or this release lacks one.
- An error that never entered the framework, such as a `TypeError` for an argument that this release lacks:
  the hunt does not fit the release. That is counted and shown, and is no candidate.
- An error by which gloo or the CPU lacks something: that says nothing of the framework.
- Any other error: a crash.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrepro.configurations.model import Value as Value

Options = Mapping[str, Value]

# The options that the runner reads, where a hunt has them.
RANKS = "ranks"  # an example's world size
DEVICES = "devices"  # JAX's, on each rank
CHECK_RACES = "check_races"  # a race is then a silent fault
WORLD_OPTIONS = frozenset({RANKS, DEVICES, CHECK_RACES})


class Option:
    """The values to try. The first is the default, and an example that does not name the option has it.

    A `main` option selects the code under test: its values are drawn equally often, and shrinking keeps it.
    `chance` is how often another option leaves its first value, where the usual third is wrong. It is 0
    where this release or machine lacks the other values.
    A `setting` is one that users' configuration files decide, so `hunt --config` does not vary it.
    `usual` are the values, beside the first, that an ordinary model and an ordinary loop have. All those of
    a setting, a main option and the number of ranks are.
    """

    def __init__(
        self,
        *values: Value,
        main: bool = False,
        chance: float | None = None,
        setting: bool = False,
        usual: Sequence[Value] = (),
    ) -> None:
        self.values, self.main, self.chance, self.setting, self.usual = values, main, chance, setting, usual

    def with_chance(self, chance: float) -> "Option":
        return Option(*self.values, main=self.main, chance=chance, setting=self.setting, usual=self.usual)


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
        default = self._space[name].values[0]
        if name not in self.read:
            self.read.add(name)
            self._on_read(name)
        return self._options.get(name, default)

    @property
    def folder(self) -> Path:
        """Empty at first, and the same on every rank."""
        return self._folder()


@dataclass(frozen=True, kw_only=True)
class Hunt:
    # These three are read without importing the hunt, so they must be literals.
    package: str
    requires: Sequence[str] = ()
    framework: str | None = "torch"  # whose process group its ranks start with

    options: Mapping[str, Option]
    run: Callable[[Example], None]
    refusals: str = ""  # a regular expression for the errors by which the framework turns options down
    preload: Sequence[str] = ()  # modules that the framework would import late; ranks are forked with them
    # Does what is slow only the first time, before ranks are forked. It has no process group.
    warm_up: Callable[[], None] | None = None
