"""Byte-compiles a layer: without .pyc files, importing torch takes several times as long.

Most of a release's files are the same as in the one before, so each is compiled once and kept in a store.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from distrepro import frameworks
from distrepro.environments import compiler, subprocesses
from distrepro.environments.cache import Cache
from distrepro.environments.settings import uv_settings
from distrepro.machine import cores

_FILES_WORTH_A_PROCESS = 100
_SELDOM_IMPORTED = [pattern for package in frameworks.known_packages() for pattern in package.seldom_imported]
_LEFT_OUT = re.compile("|".join([r"(.+/)?tests", *_SELDOM_IMPORTED]))


def compile_packages(cache: Cache, python: str, packages: Path) -> None:
    """What it leaves out, Python compiles if it is ever imported."""
    sources, store = list(_sources(packages)), _store(cache)
    store.mkdir(exist_ok=True)
    # Nothing of the layer's or the user's is imported, and a warning about old syntax is no error.
    command = [python, "-S", "-P", "-Wignore", compiler.__file__, str(store)]
    width = min(cores(), 1 + len(sources) // _FILES_WORTH_A_PROCESS)
    shares = [json.dumps(sources[start::width]) for start in range(width)]
    subprocesses.run_side_by_side(command, uv_settings.variables(), shares)


def forget_unused(cache: Cache) -> None:
    """A layer's files are hard links to the store's, so one with no other name is in no layer."""
    for path in _store(cache).glob("*"):
        if path.stat().st_nlink == 1:
            path.unlink()


def _store(cache: Cache) -> Path:
    return cache.root / "bytecode"


def _sources(packages: Path) -> Iterator[str]:
    for folder, subfolders, names in os.walk(packages):
        if _LEFT_OUT.fullmatch(os.path.relpath(folder, packages)):
            subfolders.clear()
        else:
            yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))
