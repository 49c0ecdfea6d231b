"""The bugs and mistakes that a project has accepted: `--ignore`, and `ignore` under `[tool.distrepro]`."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from distrepro.audit.pins.parsing import field, parse_toml, shaped
from distrepro.errors import UserError, suggestion
from distrepro.files import read_text
from distrepro.hunting import catalog
from distrepro.text import one_line
from distrepro.vetting.findings import KINDS

_TABLE = "tool.distrepro"


def ignored_for(path: Path, option: Sequence[str], known: Collection[str]) -> dict[str, str]:
    """For a file of a project, such as its pins: each ignored id, and where that was asked for."""
    ignored = _from_project(path) | dict.fromkeys(option, "--ignore")
    for case_id, where in ignored.items():
        if case_id not in known and case_id not in KINDS and case_id not in (leads := _ids_of_leads()):
            raise UserError(
                f"{where}: cannot ignore the unknown case {one_line(case_id, 100)!r}."
                f"{suggestion(case_id, [*known, *KINDS, *leads])} `distrepro list` shows them all."
            )
    return ignored


def _ids_of_leads() -> list[str]:
    return [lead.id for hunt in catalog.load_hunts().values() for lead in hunt.leads if lead.id]


def _from_project(pins: Path) -> dict[str, str]:
    """A file that lies in no project, as a pipe does, belongs to the current folder's."""
    path = next(_projects_around(pins.parent), None) or next(_projects_around(Path()), None)
    # A project that does not use the table is not held to valid TOML.
    if path is None or "distrepro" not in (text := read_text(path)):
        return {}
    table = field(parse_toml(path, text), _TABLE, dict, path)
    if stranger := next((key for key in table if key != "ignore"), None):
        raise UserError(f"{path}: [{_TABLE}] has no key {one_line(stranger, 100)!r}; its only key is ignore")
    entries = shaped(table.get("ignore", []), list, path, f"{_TABLE}.ignore")
    return {shaped(entry, str, path, f"each entry of {_TABLE}.ignore"): str(path) for entry in entries}


def _projects_around(folder: Path) -> Iterator[Path]:
    """Each pyproject.toml from the folder up to its repository's root, the nearest first."""
    start = Path(os.path.abspath(folder))
    for place in (start, *start.parents):
        if os.path.isfile(project := place / "pyproject.toml"):
            yield project.relative_to(Path.cwd()) if project.is_relative_to(Path.cwd()) else project
        if os.path.exists(place / ".git"):
            return
