"""The options that say how ranks run. Each is declared here, once.

Its flags, its ini setting, its part in the key of a saved result and its words in the line that repeats a run
all follow from that. A field of `WorldConfig` with the same name takes its value to the ranks.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple, get_args

from distrepro.errors import UserError
from distrepro.ranks import limits
from distrepro.world_config import WorldConfig

Interface = Literal["pytest", "distrepro"]


class Kind(NamedTuple):
    metavar: str
    read: Callable[[str, str], Any]  # from the user's text, and the flag to name in an error


class Flag(NamedTuple):
    pytest: str
    distrepro: str | None  # None where the commands do not offer it
    kind: Kind | None  # None for a switch, which turns its default round
    help: str


def number(metavar: str, convert: type, check: Callable[..., Any], *most: int) -> Kind:
    def read(text: Any, flag: str) -> Any:
        with contextlib.suppress(ValueError, TypeError):  # the check says what is wrong with it
            text = convert(text)
        return check(text, flag, *most)

    return Kind(metavar, read)


def one_of(*words: str) -> Kind:
    def read(text: str, flag: str) -> str:
        if text not in words:
            raise UserError(f"{flag} must be one of {', '.join(words)}, not {text!r}")
        return text

    return Kind("|".join(words), read)


_RANKS = number("N", int, limits.checked_count)
_REPEATS = number("N", int, limits.checked_count, limits.MAX_REPEAT)
_SECONDS = number("S", float, limits.checked_seconds)
_BACKENDS = one_of("auto", "gloo", "nccl")
_STARTS = one_of("auto", "fork", "spawn")


@dataclass(frozen=True)
class RankOptions:
    nproc: Annotated[int | None, Flag("--nproc", "--nproc", _RANKS, "Number of ranks (default: 2).")] = None
    backend: Annotated[
        str, Flag("--ranks-backend", "--backend", _BACKENDS, "auto: NCCL where each rank can have a GPU.")
    ] = "auto"
    timeout: Annotated[
        float | None, Flag("--ranks-timeout", "--timeout", _SECONDS, "Seconds until ranks count as hung.")
    ] = None
    repeat: Annotated[
        int | None, Flag("--repro-repeat", "--repeat", _REPEATS, "Run each case's trigger this often.")
    ] = None
    start: Annotated[str, Flag("--ranks-start", None, _STARTS, "auto: fork ranks where it is safe.")] = "auto"
    check_races: Annotated[
        bool, Flag("--ranks-check-races", None, None, "Fail a test that uses a tensor before its wait.")
    ] = False
    check_collectives: Annotated[
        bool, Flag("--ranks-no-collective-check", None, None, "Do not compare the ranks' collectives.")
    ] = True

    @property
    def world_size(self) -> int:
        return self.nproc or limits.DEFAULT_RANKS

    def world_config(self, framework: str | None, backend: str, **overrides: Any) -> WorldConfig:
        """`backend` is the one that was chosen, so it is never auto."""
        names = [each.name for each in fields(WorldConfig)]
        same = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return WorldConfig(**{**same, "framework": framework, "backend": backend, **overrides})

    def words(self, interface: Interface) -> list[str]:
        """The arguments that ask for these options again."""
        words = []
        for name, flag in FLAGS.items():
            spelling, value = getattr(flag, interface), getattr(self, name)
            if spelling and value != getattr(RankOptions, name):
                words += [spelling, str(value)] if flag.kind else [spelling]
        return words


FLAGS: dict[str, Flag] = {each.name: get_args(each.type)[1] for each in fields(RankOptions)}


def read_options(interface: Interface, given: Callable[[str], Any]) -> RankOptions:
    """`given(flag)` is what the user gave with a flag: its text, True for a switch, or else None or False."""
    values: dict[str, Any] = {}
    for name, flag in FLAGS.items():
        spelling = getattr(flag, interface)
        text = given(spelling) if spelling else None
        if text not in (None, False):
            values[name] = flag.kind.read(text, spelling) if flag.kind else not getattr(RankOptions, name)
    return RankOptions(**values)
