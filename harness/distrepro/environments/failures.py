"""Remembers a source build that failed, since one can take minutes to fail again."""

import json
import os
import re
import time
from pathlib import Path

from distrepro.environments.cache import Cache, key_of, read_json
from distrepro.files import write_atomically

REMEMBERED_SECONDS = 24 * 60 * 60

_BUILD_FAILED = re.compile(r"build\s+backend\s+returned\s+an\s+error")
# A build may itself download, or be cut short by the machine or the user.
_MAY_PASS = re.compile(
    r"download|fetch|network|connect|time[d ]*out|temporar|resolve\s+host|name\s+or\s+service|url\s*error"
    r"|http\s*error|ssl|proxy|no\s+space|quota|memory|too\s+many\s+open|signal|killed|interrupt",
    re.I,
)
_SHELL_STATE = ("_", "OLDPWD", "SHLVL")


def remember(cache: Cache, key: str, message: str) -> None:
    """Only where the package's own build failed, with no sign of a cause that may pass."""
    if (failed := _BUILD_FAILED.search(message)) and not _MAY_PASS.search(message, failed.end()):
        facts = {"message": message, "time": time.time(), "variables": _variables()}
        write_atomically(_path(cache, key), json.dumps(facts))


def recall(cache: Cache, key: str) -> str | None:
    """The message, until it is old or a variable has changed: PATH or CC may be what was wrong."""
    facts = read_json(_path(cache, key)) or {}
    if facts.get("variables") == _variables() and 0 <= time.time() - facts["time"] < REMEMBERED_SECONDS:
        return str(facts["message"])
    return None


def forget_all(cache: Cache) -> None:
    for path in cache.root.glob("failures/*.json"):
        path.unlink()


def _path(cache: Cache, key: str) -> Path:
    return cache.root / "failures" / f"{key}.json"


def _variables() -> str:
    return key_of({name: value for name, value in os.environ.items() if name not in _SHELL_STATE})
