"""One case's result on one version of its package."""

import datetime
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import StrEnum
from typing import Any, Literal, Self, get_args

Verdict = Literal["affected", "not-affected", "absent", "inconclusive"]
JUDGED = ("affected", "not-affected")  # the verdicts of a trigger that ran
FixOutcome = Literal["holds", "broken", "none"]


class Obstacle(StrEnum):
    """Why an inconclusive case could not be tried."""

    NONE = ""
    NOT_INSTALLED = "not-installed"
    WORLD_SIZE = "world-size"
    NO_GPU = "no-gpu"
    IMPORT = "import"
    BUILD = "build"
    COMPONENT = "component"  # it looks misspelt

    @property
    def says_nothing_of_the_release(self) -> bool:
        """The case cannot use that many ranks, or that machine."""
        return self in (Obstacle.WORLD_SIZE, Obstacle.NO_GPU)

    @property
    def is_skip(self) -> bool:
        return self.says_nothing_of_the_release or self is Obstacle.NOT_INSTALLED


@dataclass(frozen=True)
class Result:
    case: str
    package: str
    version: str | None  # None where the package is not installed
    world_size: int
    verdict: Verdict
    fix: FixOutcome
    detail: str  # one line of evidence
    evidence: str = ""  # the whole report of the failing run
    fix_detail: str = ""  # why the fix is broken, or was not run
    workaround: str = ""  # "holds" or "broken", where it was run
    workaround_detail: str = ""
    obstacle: Obstacle = Obstacle.NONE
    inferred: bool = False  # not run: its neighbours on both sides have this verdict
    commit: str = ""  # set where the package came from git, so `version` is no release
    date: str = ""
    digest: str = ""  # `CaseFile.digest`
    environment: Mapping[str, str] = field(default_factory=dict)  # python, platform, backend, torch...
    command: str = ""  # a shell line that repeats the run
    extra: Mapping[str, Any] = field(default_factory=dict)  # fields that this release does not know

    @classmethod
    def blank(cls, case: str, package: str, world_size: int, digest: str) -> Self:
        """Today's, with nothing decided yet."""
        today = datetime.datetime.now(datetime.UTC).date().isoformat()
        return cls(case, package, None, world_size, "inconclusive", "none", "", date=today, digest=digest)

    def to_json(self) -> dict[str, Any]:
        known = {name: getattr(self, name) for name in _TYPES} | {"obstacle": self.obstacle.value}
        return {**{name: v for name, v in known.items() if v or name in _REQUIRED}, **self.extra}

    @classmethod
    def from_json(cls, entry: object) -> Self:
        if not isinstance(entry, dict):
            raise ValueError("is not an object")
        for name in _REQUIRED:
            if name not in entry:
                raise ValueError(f'has no "{name}"')
            if not isinstance(entry[name], _TYPES[name]):
                raise ValueError(f'has a "{name}" of the wrong type')
        for name, allowed in (("verdict", get_args(Verdict)), ("fix", get_args(FixOutcome))):
            if entry[name] not in allowed:
                raise ValueError(f'has a "{name}" that is none of {", ".join(allowed)}')
        # The format allows any further field, so one of another shape is kept as it came.
        known = {name: v for name, v in entry.items() if isinstance(v, _TYPES.get(name, ()))}
        if known.pop("obstacle", None) in list(Obstacle):
            known["obstacle"] = Obstacle(entry["obstacle"])
        return cls(**known, extra={name: v for name, v in entry.items() if name not in known})


_NOT_TEXT: dict[str, Any] = {"version": str | None, "world_size": int, "inferred": bool, "environment": dict}
_TYPES = {f.name: _NOT_TEXT.get(f.name, str) for f in fields(Result) if f.name != "extra"}
_REQUIRED = [f.name for f in fields(Result) if f.default is MISSING and f.default_factory is MISSING]
