"""Finds a Python that a release can run on."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from uv import find_uv_bin

from distrepro.environments import subprocesses
from distrepro.errors import UserError

_MINORS = range(11, 20)  # the ranks need 3.11
_DESCRIBE = (
    "import os, platform, sys; print(platform.python_version()); print(os.path.realpath(sys.executable))"
)


@dataclass(frozen=True)
class Python:
    path: str
    version: str


def running_python() -> Python:
    base = getattr(sys, "_base_executable", sys.executable)  # outlives the venv that distrepro is in
    return Python(os.path.realpath(base), platform.python_version())


def suits(python: Python, requires_python: str) -> bool:
    return _parse(requires_python).contains(python.version, prereleases=True)


@cache
def python_for(requires_python: str) -> Python:
    """The running Python where it suits, else the oldest that does: it has the most wheels."""
    if suits(running_python(), requires_python):
        return running_python()
    wanted = _parse(requires_python)
    minors = [f"3.{n}" for n in _MINORS if f"3.{n}.0" in wanted or f"3.{n}.99" in wanted]
    for minor in minors:
        for path in _candidates(minor):
            with suppress(subprocesses.CommandFailed, ValueError):  # such as an unselected pyenv shim
                version, real_path = subprocesses.run([path, "-I", "-c", _DESCRIBE]).splitlines()
                if version in wanted:
                    return Python(real_path, version)
    if not minors:
        raise UserError(f"it needs Python {wanted}, and ranks need 3.11 or later")
    raise UserError(f"it needs Python {wanted} and none was found: run `uv python install {minors[0]}`")


def _parse(requires_python: str) -> SpecifierSet:
    try:
        return SpecifierSet(requires_python)
    except InvalidSpecifier:  # pip ignores a malformed one too
        return SpecifierSet()


def _candidates(minor: str) -> Iterator[str | Path]:
    yield f"python{minor}"
    with suppress(subprocesses.CommandFailed):
        yield subprocesses.run([find_uv_bin(), "python", "find", "--system", "--no-project", minor]).strip()
    root = os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv"
    with suppress(subprocesses.CommandFailed):
        root = subprocesses.run(["pyenv", "root"]).strip()
    yield from sorted(Path(root).glob(f"versions/{minor}.*/bin/python"), reverse=True)
