"""The operating system's part in leaving no process behind."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import sys

# Asks a rank for its stack. Tests of pre-emption take the user signals, so those are the second choice.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)

_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_when_closed(lifeline: int) -> None:
    """Have the kernel kill this process group when the pipe closes, whatever the process is doing then."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if is_readable(lifeline):
        os._exit(1)


def survive_closing(lifeline: int) -> None:
    fcntl.fcntl(lifeline, fcntl.F_SETFL, 0)


def is_readable(fd: int, seconds: float = 0) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def adopt_orphans() -> None:
    """Descendants whose parent ends become children of this process, so that it can find them."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def children() -> set[int]:
    """This process's children, also those that are half dead. Empty where there is no /proc."""
    found, own = set(), os.getpid()
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if name.isdigit():
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
                _, parent = file.read().rpartition(b")")[2].split()[:2]
                if int(parent) == own:
                    found.add(int(name))
    return found
