"""What the user has told uv, in its variables and its files."""

import os
import re
import sys
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from uv import find_uv_bin

from distrepro.environments import subprocesses
from distrepro.environments.requirements import local_path, stamps_of
from distrepro.errors import UserError
from distrepro.text import redacted

_WITHHELD = (
    "PYTHONPATH",
    "VIRTUAL_ENV",
    "UV_PYTHON",
    "UV_SYSTEM_PYTHON",
    "UV_REQUIRE_HASHES",
    "UV_NO_INSTALLER_METADATA",
)
# The settings that change what a requirement resolves to.
_STEERING_FILES = ("UV_OVERRIDE", "UV_CONSTRAINT", "UV_EXCLUDE")
_STEERING_VARIABLES = ("UV_EXCLUDE_NEWER", "UV_RESOLUTION", "UV_PRERELEASE")
_STEERING_KEYS = (
    "override-dependencies",
    "constraint-dependencies",
    "exclude-dependencies",
    "dependency-metadata",
    "exclude-newer",
    "exclude-newer-package",
    "resolution",
    "prerelease",
    "torch-backend",
)
_INCLUDED = re.compile(r"^[ \t]*(?:-[rc]|--requirement|--constraint)[ \t=]*(\S+)", re.M)
_LOCAL_FILE = re.compile(r"(?:file:|\.{0,2}/)[^\s'\";#\\]+")


def variables() -> dict[str, str]:
    """The user's variables, less those that would send an install elsewhere or hide its origin."""
    return {name: value for name, value in os.environ.items() if name not in _WITHHELD}


def addresses(given: Mapping[str, str]) -> dict[str, list[str]]:
    """The indexes and find-links, by pip's option for each. uv itself says which are in force."""
    command = [find_uv_bin(), "pip", "compile", "-", "--no-header", "--python", sys.executable, "--offline"]
    try:
        output = subprocesses.run([*command, "--emit-index-url", "--emit-find-links"], given)
    except subprocesses.CommandFailed as error:
        raise UserError(f"uv cannot use its settings: {error}") from None
    found: dict[str, list[str]] = {}
    for line in output.splitlines():
        option, _, value = line.partition(" ")
        found.setdefault(option, []).append(value)
    return found


def public_index() -> str:
    """The one that uv uses when nothing is set."""
    unset = {name: v for name, v in variables().items() if not name.startswith("UV_") or "CACHE" in name}
    (address,) = addresses({**unset, "UV_NO_CONFIG": "1"})["--index-url"]
    return address


class Configuration:
    """What uv has no stable way to print. It is read from each file that uv might use, nearest first."""

    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []
        self._unparsed: list[str] = []  # uv's TOML is newer than Python's, so it may obey these
        for path in _configuration_files():
            self._read(path)

    def may_set(self, key: str) -> bool:
        return any(key in table for table in self._tables) or any(key in text for text in self._unparsed)

    def steering(self) -> list[object]:
        """For a cache key: the overrides, constraints and the like. Empty where there are none."""
        found: list[object] = [(key, t[key]) for t in self._tables for key in _STEERING_KEYS if t.get(key)]
        found += [text for text in self._unparsed if any(key in text for key in _STEERING_KEYS)]
        found += [(name, value) for name in _STEERING_VARIABLES if (value := os.environ.get(name))]
        for name in _STEERING_FILES:
            seen: set[Path] = set()
            paths = map(Path, os.environ.get(name, "").split())
            found += [(name, text) for path in paths for text in _with_included(path, seen)]
        wheels = stamps_of(local_path(address) for address in _LOCAL_FILE.findall(repr(found)))
        return [*found, *wheels]

    def login_for(self, page: str) -> tuple[str, str] | None:
        """From UV_INDEX_<NAME>_USERNAME and _PASSWORD where its index has a name, or from its address."""
        given = f"{os.environ.get('UV_INDEX', '')} {os.environ.get('UV_DEFAULT_INDEX', '')}"
        named = re.findall(r"(?<!\S)([\w.-]+)=(\S+)", given)
        entries = [e for t in self._tables if isinstance(t.get("index"), list) for e in t["index"]]
        named += [(str(e["name"]), str(e.get("url"))) for e in entries if isinstance(e, dict) and "name" in e]
        for name, index in sorted(named, key=lambda pair: len(pair[1]), reverse=True):
            prefix = f"UV_INDEX_{re.sub('[^A-Z0-9]', '_', name.upper())}"
            user, password = os.environ.get(f"{prefix}_USERNAME"), os.environ.get(f"{prefix}_PASSWORD")
            is_its_page = redacted(page).lower().startswith(redacted(index).lower().rstrip("/") + "/")
            if is_its_page and (user or password):
                return user or "", password or ""
        parts = urlsplit(page)
        return None if parts.username is None else (unquote(parts.username), unquote(parts.password or ""))

    def _read(self, path: Path) -> None:
        try:
            text = path.read_text(encoding="utf-8", errors="replace")
        except OSError:  # uv passes over it too
            return
        try:
            table: Any = tomllib.loads(text)
        except (ValueError, RecursionError):
            self._unparsed.append(text)
            return
        for key in ("tool", "uv") if path.name == "pyproject.toml" else ():
            table = table.get(key) if isinstance(table, dict) else None
        if isinstance(table, dict):
            self._tables += [each for each in (table.get("pip"), table) if isinstance(each, dict)]


def _configuration_files() -> list[Path]:
    start = Path(os.environ.get("UV_WORKING_DIR", "")).absolute()
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [start / chosen]
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "y", "yes", "t", "true", "on"):
        return []
    project = (start / os.environ.get("UV_PROJECT", "")).resolve()
    nearby = [
        folder / name for folder in (project, *project.parents) for name in ("uv.toml", "pyproject.toml")
    ]
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [*nearby, *(Path(folder, "uv/uv.toml") for folder in (user, *system, "/etc"))]


def _with_included(path: Path, seen: set[Path]) -> Iterator[str]:
    """A requirements file's text, and that of the files it names. One that is not here gives its name."""
    text = str(path)
    with suppress(OSError):
        text = path.read_text(encoding="utf-8", errors="replace")
    yield text
    seen.add(path.resolve())
    for name in _INCLUDED.findall(text):
        if (path.parent / name).resolve() not in seen:
            yield from _with_included(path.parent / name, seen)
