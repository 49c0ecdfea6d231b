"""Finds the hunts without importing them, so that no framework is needed."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import distrepro_hunts
from distrepro.cases.reading import declared_values
from distrepro.hunting.known.leads import Lead, read_leads


@dataclass(frozen=True)
class HuntFile:
    """A hunt's name and module, the literal fields of its `Hunt`, and what it has met before."""

    name: str
    module: str
    package: str
    requires: Sequence[str] = ()
    framework: str | None = "torch"
    leads: Sequence[Lead] = ()


def load_hunts() -> dict[str, HuntFile]:
    hunts = {}
    for path in sorted(Path(distrepro_hunts.__path__[0]).glob("*/__init__.py")):
        if (name := path.parent.name) != "common":
            values = declared_values(
                ast.parse(path.read_bytes()), "Hunt", ("package", "requires", "framework")
            )
            hunts[name] = HuntFile(
                name, f"{distrepro_hunts.__name__}.{name}", **values, leads=read_leads(path.parent)
            )
    return hunts
