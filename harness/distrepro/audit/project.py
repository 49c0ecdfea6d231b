"""Finds a project's pins, configurations and source. None of its code runs."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distrepro.audit.pins import read_pins
from distrepro.audit.pins.model import Pin
from distrepro.errors import UserError
from distrepro.files import read_text

MAX_ENTRIES = 200_000

_PIN_FILE = re.compile(
    r"((.*[-_.])?(requirements?|constraints)([-_.].*)?\.(txt|in)|(uv|poetry|pdm|pixi)\.lock|setup\.(py|cfg)"
    r"|(pyproject|pixi|hatch|pylock(\..+)?)\.toml|(conda[-_])?env(ironment)?([-_.].*)?\.ya?ml)",
    re.I,
)
_SOURCE_SUFFIXES = (".py", ".sh", ".slurm", ".sbatch", ".json", ".yaml", ".yml")
_OTHERS_CODE = ("site-packages", "node_modules", "__pycache__")
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


@dataclass(frozen=True)
class Project:
    anchor: Path  # a file, from which the list of what to ignore is looked for
    files: list[Sequence[Pin]] = field(default_factory=list)
    pinning: list[Path] = field(default_factory=list)  # those files, where they were found in a folder
    sources: list[Path] = field(default_factory=list)  # with its configurations
    unread: list[str] = field(default_factory=list)


def read_project(path: Path) -> Project:
    """A file is a project with those pins and no source."""
    if not os.path.isdir(path):
        return Project(path, [read_pins(path)])
    project = Project(path / "pyproject.toml")
    for file in _files_in(path, project.unread):
        if _holds_pins(file):
            project.pinning.append(file)
            try:
                project.files.append(read_pins(file))
            except UserError as error:  # the others can still be answered for
                project.unread.append(str(error))
        elif file.suffix.lower() in _SOURCE_SUFFIXES:
            project.sources.append(file)
    if not (project.files or project.unread):
        raise UserError(
            f"{path} has no requirements file, lock file, pyproject.toml, setup.py, setup.cfg or "
            "environment.yml. Add the output of `pip freeze` as another file."
        )
    return project


def _holds_pins(file: Path) -> bool:
    if file.parent.name.lower() == "requirements" and file.suffix.lower() in (".txt", ".in"):
        return True
    if not _PIN_FILE.fullmatch(file.name):
        return False
    try:
        # Other things are called environments too, such as those of reinforcement learning.
        return file.suffix.lower() not in (".yml", ".yaml") or "dependencies:" in read_text(file)
    except UserError:
        return True  # so that the reason is told


def _files_in(folder: Path, unread: list[str]) -> Iterator[Path]:
    seen = 0
    for place, folders, names in os.walk(
        folder, onerror=lambda error: unread.append(f"cannot read {error.filename}: {error.strerror}")
    ):
        if (seen := seen + len(folders) + len(names)) > MAX_ENTRIES:
            raise UserError(
                f"{folder} has more than the limit of {MAX_ENTRIES:,} files; name the code's folder"
            )
        if _MARKS_OF_AN_ENVIRONMENT & {*folders, *names} and place != str(folder):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _OTHERS_CODE)
        # Reading a pipe could wait for ever.
        yield from filter(
            os.path.isfile, (Path(place, name) for name in sorted(names) if not name.startswith("."))
        )
