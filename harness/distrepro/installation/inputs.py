"""Notices the user's own files that a script or a case reads, so that no saved result outlives them.

This runs in the Python under test, on the standard library.
"""

import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import all_suffixes
from typing import Any

from distrepro.installation.origins import spec_of
from distrepro.ranks.worker.messages import Note

_MISSING = "missing"
_SYSTEM = ("/proc", "/sys", "/dev")
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_RUNS_CODE = re.compile(r"python|torchrun|\.py\b|\.sh\b")
# multiprocessing imports one of these when it first spawns.
_SPAWNERS = ("popen_spawn_posix.py", "popen_forkserver.py")


class InputRead(Note):
    path: str
    stamp: str


class InputsUnknown(Note):
    """The rank has started another interpreter, whose reading cannot be watched."""


def stamp_of(path: str) -> str:
    """Changes when a file is written, or when a folder gains or loses something that could be imported."""
    try:
        facts = os.stat(path)
        if not stat.S_ISDIR(facts.st_mode):
            return f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
        suffixes = tuple(all_suffixes())
        names = {name for name in os.listdir(path) if name.isidentifier() or name.endswith(suffixes)}
        return str(zlib.crc32(ascii(sorted(names - {"__pycache__"})).encode()))
    except (OSError, ValueError):
        return _MISSING


@dataclass
class Inputs:
    """What all the runs of one case or script have read, as the supervisor keeps it."""

    known_otherwise: Sequence[str]  # files and folders that are not watched
    stamps: set[tuple[str, str]] = field(default_factory=set)  # a path has several if it changed meanwhile
    is_whole: bool = True

    def add(self, notes: Iterable[Note]) -> None:
        """Call it when a run is over. A file that has gone by then was the run's own scratch."""
        for note in notes:
            if isinstance(note, InputsUnknown):
                self.is_whole = False
            elif isinstance(note, InputRead) and (note.stamp == _MISSING or os.path.exists(note.path)):
                self.stamps.add((note.path, note.stamp))


class InputWatch:
    """Tells of each input before it is read, since the rank may then hang or die."""

    def __init__(self, known_otherwise: Sequence[str], tell: Callable[[Note], None]) -> None:
        unwatched = (*known_otherwise, os.path.dirname(os.__file__), *_SYSTEM)
        self._unwatched = tuple(os.path.join(os.path.abspath(each), "") for each in unwatched)
        self._tell = tell
        self._seen: set[str] = set()

    def start(self) -> None:
        """A forked rank has imported much already, and its finders have listed the folders of `sys.path`."""
        specs = [spec_of(module) for module in list(sys.modules.values())]
        for path in (*sys.path, *(spec.origin for spec in specs if spec and spec.has_location)):
            self._see(path)
        sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_WRONLY:
                self._see(arguments[0])
        elif event == "exec":  # a module's source is not opened where its bytecode is cached
            file = getattr(arguments[0], "co_filename", "<unknown>")
            if file.endswith(_SPAWNERS):
                self._tell(InputsUnknown())
            elif not file.startswith("<"):
                self._see(file)
        elif event == "import":  # names a file only for a compiled module
            self._see(arguments[1])
        elif event in ("os.listdir", "os.scandir"):
            self._see(arguments[0])
        elif event in _STARTS_A_PROGRAM and _RUNS_CODE.search(repr(arguments[:2])):
            self._tell(InputsUnknown())

    def _see(self, name: object) -> None:
        if not isinstance(name, str | bytes | os.PathLike):  # such as a descriptor
            return
        try:
            path = os.path.abspath(os.fsdecode(name))
        except OSError:  # the current folder has gone, so there is nothing to read
            return
        is_unwatched = f"{path}{os.sep}".startswith(self._unwatched) or "__pycache__" in path
        if not is_unwatched and path not in self._seen:
            self._seen.add(path)  # first, since stamping a folder lists it
            self._tell(InputRead(path, stamp_of(path)))
