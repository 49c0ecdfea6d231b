"""pixi's tables, in pixi.toml or under `tool.pixi`, and its lock file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from distrepro.audit.pins import conda, conda_lists
from distrepro.audit.pins.model import FROM_SOURCE, SOURCE_KEYS, Pin, name_on_index
from distrepro.audit.pins.parsing import Table, field, shaped
from distrepro.audit.pins.requirements import parse_requirement

LOCKED = re.compile(r"^- (conda|pypi): (\S+)", re.M)


def pins(path: Path, table: Table, condition: str = "") -> Iterator[Pin]:
    for key, read in (("dependencies", _from_conda), ("pypi-dependencies", _from_index)):
        found = []
        for name, value in field(table, key, dict, path).items():
            entry = {"version": value} if isinstance(value, str) else shaped(value, dict, path, name)
            if entry.keys() & SOURCE_KEYS:
                found.append(Pin(name_on_index(name), "", str(path), unreleased=FROM_SOURCE))
            else:
                found.append(
                    read(name, field(entry, "version", str, path).strip("* ") and entry["version"], path)
                )
        yield from (replace(pin, condition=condition) for pin in conda.without_bare_repeats(found))
    for kind in ("feature", "target"):
        for name, inner in field(table, kind, dict, path).items():
            within = ", ".join(filter(None, [condition, f"{kind} {name}"]))
            yield from pins(path, shaped(inner, dict, path, name), within)


def lock_pins(path: Path, text: str) -> Iterator[Pin]:
    """Each package's address holds its name and its version."""
    for number, line in enumerate(text.split("\n"), 1):
        if locked := LOCKED.match(line):
            read = conda_lists.listed_pin if locked[1] == "conda" else parse_requirement
            yield replace(read("./" if locked[2] == "." else locked[2], f"{path}:{number}"), standalone=True)


def _from_conda(name: str, versions: str, path: Path) -> Pin:
    return replace(conda.conda_pin(f"{name} {versions}".strip(), str(path)), standalone=True)


def _from_index(name: str, versions: str, path: Path) -> Pin:
    return parse_requirement(name + versions, str(path))
