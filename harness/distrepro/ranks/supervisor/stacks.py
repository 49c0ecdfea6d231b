"""Reads faulthandler's dumps."""

import linecache
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from distrepro.ranks.worker.rank import is_ours

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.MULTILINE)
SOURCE_INDENT = "      "


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def frames_of(dump: str, hidden_folders: Sequence[str], crashed: bool = False) -> tuple[Frame, ...]:
    """The main thread's frames, or those of the thread that crashed, outermost first and without ours."""
    threads = _THREAD.split(dump)[1:]
    current = [thread for thread in threads if crashed and thread.startswith("Current")]
    chosen = (current or threads or [""])[-1]  # the oldest thread comes last
    return shown(_parsed(chosen)[::-1], hidden_folders)


def frames_of_other_threads(dump: str) -> list[Frame]:
    return [frame for thread in _THREAD.split(dump)[1:-1] for frame in _parsed(thread)]


def _parsed(thread: str) -> list[Frame]:
    return [Frame(file, int(line), function) for file, line, function in _FRAME.findall(thread)]


def shown(frames: Sequence[Frame], hidden_folders: Sequence[str]) -> tuple[Frame, ...]:
    return tuple(frame for frame in frames if not _is_hidden(frame.file, hidden_folders))


def without_hidden_frames(output: str, hidden_folders: Sequence[str]) -> str:
    """A test runner's own frames in a dump would crowd out what came before it."""
    frames = [(line, _FRAME.match(line)) for line in output.splitlines()]
    return "\n".join(line for line, frame in frames if not (frame and _is_hidden(frame[1], hidden_folders)))


def _is_hidden(file: str, folders: Sequence[str]) -> bool:
    return is_ours(file) or any(f"{os.sep}{folder}{os.sep}" in file for folder in folders)


def format_frames(frames: tuple[Frame, ...]) -> list[str]:
    lines = []
    for frame in frames:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        if source := linecache.getline(frame.file, frame.line).strip():
            lines.append(f"{SOURCE_INDENT}{source}")
    return lines
