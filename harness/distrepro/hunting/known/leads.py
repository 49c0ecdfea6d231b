"""The failures that a hunt has met before, from its `candidates.toml`, and how one is recognised."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distrepro.hunting.example import Option, Options, Value
from distrepro.hunting.outcomes import ExampleOutcome


@dataclass(frozen=True, kw_only=True, eq=False)
class Lead:
    """docs/hunts.md describes the fields."""

    id: str = ""  # with its hunt's name before it; one that has a case goes by the case's id
    what: str
    release: str
    example: Options
    needs: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    fails: str = ""
    cause: str = ""
    case: str = ""
    link: str = ""
    sometimes: bool = False
    cpu_only: bool = False

    def has_trigger(self, example: Options, space: Mapping[str, Option]) -> bool:
        def has(name: str, values: Sequence[Value]) -> bool:
            value = example.get(name, space[name].values[0])
            return value in values if values else value != space[name].values[0]

        return all(has(name, values) for name, values in self.needs.items())

    def has_symptom(self, failure: ExampleOutcome, own: ExampleOutcome | None) -> bool:
        """`own` is how the lead's example ends on the same installation. A racy lead has none."""
        if own and not own.failed:
            return False
        if self.fails:
            return bool(re.search(self.fails, f"{failure.cause}\n{failure.detail}"))
        return bool(own and (own.kind, own.origin) == (failure.kind, failure.origin))


def read_leads(folder: Path) -> list[Lead]:
    path, leads = folder / "candidates.toml", []
    for entry in tomllib.loads(path.read_text("utf-8"))["candidate"] if path.exists() else []:
        example = json.loads(entry["example"])
        usual = {"needs": {name: [value] for name, value in example.items()}}
        named = {"id": f"{folder.name}/{entry['id']}"} if "id" in entry else {}
        leads.append(Lead(**usual | entry | named | {"example": example}))
    return leads
