"""Runs uv and git, and keeps credentials out of what they say."""

import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from distrepro.errors import UserError
from distrepro.text import printable, redacted, without_middle

_STOPPED = {status for each in (signal.SIGINT, signal.SIGTERM) for status in (-each, 128 + each)}

_running: set[subprocess.Popen[str]] = set()


class CommandFailed(UserError):
    """The message is the program's own."""


class CommandStopped(CommandFailed):
    """It was told to end, so nothing else should be tried in its place."""


def summary(errors: str) -> str:
    """One line. The cause is at the start of a resolver's message, and at the end of a build's."""
    before_hint = re.split(r"\n\s*hint:", errors)[0]
    line = " ".join(printable(re.sub("[\u00d7\u2500-\u257f\u25b6]", "", before_hint)).split())
    return without_middle(line, 400)


def run(command: Sequence[str | Path], environment: Mapping[str, str] | None = None, stdin: str = "") -> str:
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise CommandFailed(f"cannot run {command[0]}: {error.strerror}") from None
    with process:
        _running.add(process)
        try:
            output, errors = process.communicate(stdin)
        except BaseException:
            process.terminate()
            raise
        finally:
            _running.discard(process)
    if process.returncode:
        silent = f"{Path(command[0]).name} ended with status {process.returncode}"
        failure = CommandStopped if process.returncode in _STOPPED else CommandFailed
        raise failure(redacted(errors.strip()) or silent)
    return output


def end_running() -> None:
    """Ends what other threads are waiting for, so that an interrupt need not wait for a download."""
    for process in list(_running):
        process.terminate()
