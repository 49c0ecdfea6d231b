"""Zygotes import side by side, so in a new environment each would compile every module."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from typing import Any

from distrepro.ranks.worker.watching.patching import wrap


def compile_in_turn() -> Callable[[], None]:
    """One process compiles a module, and the others wait and read its bytecode. The result undoes this."""
    return wrap(SourceFileLoader, "get_code", _get_code)


def _get_code(get_code: Any, loader: SourceFileLoader, *arguments: Any, **keywords: Any) -> Any:
    """This runs none of the module, so no lock is held while an import waits for its peers."""
    with contextlib.ExitStack() as held:
        if _will_be_saved(loader.path):
            with contextlib.suppress(OSError):  # on a file system without locks, each compiles
                fcntl.flock(held.enter_context(open(loader.path, "rb")), fcntl.LOCK_EX)
        return get_code(loader, *arguments, **keywords)


def _will_be_saved(source: str) -> bool:
    if sys.dont_write_bytecode or os.path.exists(cache_from_source(source)):
        return False
    return os.access(os.path.dirname(source), os.W_OK)
