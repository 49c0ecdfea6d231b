"""The options that say how ranks run. Each is declared here, once.

Its flags, its ini setting, its part in the key of a saved result and its words in the line that repeats a run
all follow from that. A field of `WorldConfig` with the same name takes its value to the ranks.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from distrepro.errors import UserError
from distrepro.ranks import limits
from distrepro.world_config import WorldConfig

Interface = Literal["pytest", "distrepro"]


@dataclass(frozen=True)
class Kind:
    metavar: str
    read: Callable[[str, str], Any]  # from the user's text, and the flag to name in an error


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


@dataclass(frozen=True)
class Flag:
    pytest: str
    distrepro: str | None  # None where the commands do not offer it
    kind: Kind | None  # None for a switch, which turns its default round
    help: str


def _option(default: object, pytest: str, distrepro: str | None, kind: Kind | None, help: str) -> Any:
    return field(default=default, metadata={"flag": Flag(pytest, distrepro, kind, help)})


@dataclass(frozen=True)
class RankOptions:
    nproc: int | None = _option(
        None,
        "--nproc",
        "--nproc",
        number("N", int, limits.checked_count),
        f"Number of ranks, from 1 to {limits.MAX_RANKS} (default: {limits.DEFAULT_RANKS}).",
    )
    backend: str = _option(
        "auto",
        "--ranks-backend",
        "--backend",
        one_of("auto", "gloo", "nccl"),
        "torch's backend (default: auto, which is NCCL where each rank can have a GPU).",
    )
    timeout: float | None = _option(
        None,
        "--ranks-timeout",
        "--timeout",
        number("S", float, limits.checked_seconds),
        "Seconds after which a test, a case's step or a script counts as hung.",
    )
    repeat: int | None = _option(
        None,
        "--repro-repeat",
        "--repeat",
        number("N", int, limits.checked_count, limits.MAX_REPEAT),
        "Run each case's trigger this often, for a racy bug.",
    )
    start: str = _option(
        "auto",
        "--ranks-start",
        None,
        one_of("auto", "fork", "spawn"),
        "Fork ranks, or start fresh interpreters (default: auto, which forks where that is safe).",
    )
    check_races: bool = _option(
        False, "--ranks-check-races", None, None, "Fail a test that uses a tensor before its wait."
    )
    check_collectives: bool = _option(
        True, "--ranks-no-collective-check", None, None, "Do not compare the ranks' collectives."
    )

    @property
    def world_size(self) -> int:
        return self.nproc or limits.DEFAULT_RANKS

    def world_config(self, framework: str | None, backend: str, **overrides: Any) -> WorldConfig:
        """`backend` is the one that was chosen, so it is never auto."""
        same = {
            each.name: getattr(self, each.name) for each in fields(WorldConfig) if hasattr(self, each.name)
        }
        return WorldConfig(**{**same, "framework": framework, "backend": backend, **overrides})

    def words(self, interface: Interface) -> list[str]:
        """The arguments that ask for these options again."""
        words = []
        for name, flag in FLAGS.items():
            spelling, value = getattr(flag, interface), getattr(self, name)
            if spelling and value != getattr(RankOptions, name):
                words += [spelling, str(value)] if flag.kind else [spelling]
        return words


FLAGS: dict[str, Flag] = {each.name: each.metadata["flag"] for each in fields(RankOptions)}


def read_options(interface: Interface, given: Callable[[str], Any]) -> RankOptions:
    """`given(flag)` is what the user gave with a flag: its text, True for a switch, or else None or False."""
    values: dict[str, Any] = {}
    for name, flag in FLAGS.items():
        spelling = getattr(flag, interface)
        text = given(spelling) if spelling else None
        if text not in (None, False):
            values[name] = flag.kind.read(text, spelling) if flag.kind else not getattr(RankOptions, name)
    return RankOptions(**values)
