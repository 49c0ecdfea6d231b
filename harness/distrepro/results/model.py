"""Results, and the file format that stores them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from distrepro.errors import UserError
from distrepro.files import read_bounded, write_atomically

FORMAT = 1
MAX_FILE_BYTES = 64 * 2**20

Verdict = Literal["affected", "not-affected", "absent", "inconclusive"]
FixOutcome = Literal["holds", "broken", "none"]


@dataclass(frozen=True)
class Result:
    """One case on one version of its package."""

    case: str
    package: str
    version: str | None  # None where the package is not installed
    world_size: int
    verdict: Verdict
    fix: FixOutcome
    detail: str  # one line of evidence
    evidence: str = ""  # the whole report of the failing run
    fix_detail: str = ""  # why the fix is broken, or was not run
    # Why an inconclusive case never reached its control: "not-installed", "world-size", "no-gpu",
    # "import" or "build".
    obstacle: str = ""
    inferred: bool = False  # not run: its neighbours on both sides have this verdict
    commit: str = ""  # set where the package came from git, so `version` is no release
    date: str = ""
    digest: str = ""  # `CaseFile.digest`
    environment: Mapping[str, str] = field(default_factory=dict)  # python, platform, backend, torch...
    command: str = ""  # a shell line that repeats the run
    extra: Mapping[str, Any] = field(default_factory=dict)  # fields that this release does not know

    def to_json(self) -> dict[str, Any]:
        known = {name: getattr(self, name) for name in _TYPES}
        return {**{name: v for name, v in known.items() if v or name in _REQUIRED}, **self.extra}

    @classmethod
    def from_json(cls, entry: object) -> Result:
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
        return cls(**known, extra={name: v for name, v in entry.items() if name not in known})


_NOT_TEXT: dict[str, Any] = {"version": str | None, "world_size": int, "inferred": bool, "environment": dict}
_TYPES = {f.name: _NOT_TEXT.get(f.name, str) for f in fields(Result) if f.name != "extra"}
_REQUIRED = [f.name for f in fields(Result) if f.default is MISSING and f.default_factory is MISSING]


def dumps(results: Iterable[Result], **top_level: Any) -> str:
    """One result a line, so that a stored file diffs well."""
    head = json.dumps({"format": FORMAT, **top_level})[:-1]
    rows = ",\n".join(json.dumps(result.to_json()) for result in results)
    return f'{head}, "results": [\n{rows}\n]}}\n'


def save(path: Path, results: Iterable[Result], **top_level: Any) -> None:
    write_atomically(path, dumps(results, **top_level))


def load(path: Path) -> list[Result]:
    return load_document(path)[0]


def load_document(path: Path) -> tuple[list[Result], dict[str, Any]]:
    """A file's results, and its other top-level fields, such as bisect's `first_changed`."""
    try:
        document = json.loads(read_bounded(path, MAX_FILE_BYTES))  # from bytes, it detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is cut short or is not JSON ({error}); write it again") from error
    version = document.pop("format", None) if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT:
        raise UserError(f"{path} has results format {version}, newer than {FORMAT}; upgrade distrepro")
    if version != FORMAT or not isinstance(document.get("results"), list):
        raise UserError(f'{path} is not a results file: it needs "format": {FORMAT} and a list "results"')
    results = []
    for number, entry in enumerate(document.pop("results"), 1):
        try:
            results.append(Result.from_json(entry))
        except ValueError as error:
            raise UserError(f"{path}: result {number} {error}") from error
    return results, document
