"""Reads faulthandler's dumps."""

from __future__ import annotations

import linecache
import os
import re
from typing import NamedTuple

from distrepro.ranks.worker.rank import is_ours

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.MULTILINE)
_RUNNER_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy"))
SOURCE_INDENT = "      "


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def frames_of(dump: str, crashed: bool = False) -> tuple[Frame, ...]:
    """The main thread's frames, or those of the thread that crashed, outermost first and without ours."""
    threads = _THREAD.split(dump)[1:]
    current = [thread for thread in threads if crashed and thread.startswith("Current")]
    chosen = (current or threads or [""])[-1]  # the oldest thread comes last
    frames = [Frame(file, int(line), function) for file, line, function in _FRAME.findall(chosen)]
    return tuple(frame for frame in reversed(frames) if not _is_runners(frame.file))


def without_runner_frames(output: str) -> str:
    """pytest's own frames in a dump would crowd out what came before it."""
    lines = output.splitlines()
    return "\n".join(line for line in lines if not ((frame := _FRAME.match(line)) and _is_runners(frame[1])))


def _is_runners(file: str) -> bool:
    return is_ours(file) or any(folder in file for folder in _RUNNER_FOLDERS)


def format_frames(frames: tuple[Frame, ...]) -> list[str]:
    lines = []
    for frame in frames:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        if source := linecache.getline(frame.file, frame.line).strip():
            lines.append(f"{SOURCE_INDENT}{source}")
    return lines
