"""Reads the pins in requirements files, lock files and package lists."""

import re
from collections.abc import Iterator
from pathlib import Path

from distrepro.audit.pins import conda, conda_lists, listings, locks, pixi, pyproject, requirements
from distrepro.audit.pins.model import Pin
from distrepro.audit.pins.parsing import field, parse_toml
from distrepro.audit.pins.setup_files import setuptools_pins
from distrepro.errors import UserError
from distrepro.files import read_text

_TOML_NAMES = ("uv.lock", "poetry.lock", "pdm.lock")
_TOML_START = re.compile(
    r"^[ \t]*(\[\[?(package|project|tool|metadata|dependency-groups)|lock-version)\b", re.M
)
_CONDA_START = re.compile(r"^dependencies:", re.M)
_JSON_START = re.compile(r"^(\[\s*[{\]]|\{)", re.M)


def read_pins(path: Path) -> list[Pin]:
    """Tells the format by the content too, so that a renamed file or a pipe is read alike."""
    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix in (".py", ".cfg"):
        return setuptools_pins(path, text)
    if pixi.LOCKED.search(text):
        return list(pixi.lock_pins(path, text))
    if suffix == ".toml" or path.name.lower() in _TOML_NAMES or _TOML_START.search(text):
        return list(_toml_pins(path, text))
    if suffix in (".yml", ".yaml") or _CONDA_START.search(text):
        return conda.pins(path, text)
    if suffix == ".json" or _JSON_START.search(text):
        return list(listings.json_pins(path, text))
    if conda_lists.is_list(text):
        return conda_lists.pins(path, text)
    if listings.is_table(text):
        return list(listings.table_pins(path, text))
    return list(requirements.Reader().pins(path, text))


def _toml_pins(path: Path, text: str) -> Iterator[Pin]:
    document = parse_toml(path, text)
    if "lock-version" in document:
        return locks.pylock_pins(path, document)
    if "version" in document and document.keys() & {"package", "requires-python"}:
        return locks.uv_pins(path, document)
    if "lock_version" in field(document, "metadata", dict, path):
        return locks.pdm_pins(path, document)
    if "workspace" in document or "channels" in field(document, "project", dict, path):
        return pixi.pins(path, document)
    if "envs" in document:
        return pyproject.hatch_pins(path, document)
    if document.keys() & {"package", "metadata"}:
        return locks.poetry_pins(path, document)
    if document.keys() & {"project", "tool", "dependency-groups", "build-system"}:
        return pyproject.pins(path, document)
    raise UserError(
        f"{path} is empty, or is none of uv.lock, poetry.lock, pdm.lock, pylock.toml, pyproject.toml, "
        "pixi.toml and hatch.toml"
    )
