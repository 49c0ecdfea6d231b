"""The operating system's part in leaving no process behind."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import select
import signal
import sys

# Asks a rank for its stack. Tests of pre-emption take the user signals, so those are the second choice.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)

_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2**21
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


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
    if _libc:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def stop_preempting() -> None:
    """A thread that wakes then leaves the core to the one that woke it, which will soon wait anyway."""
    with contextlib.suppress(OSError):  # only speed is lost
        for thread in map(int, os.listdir("/proc/self/task") if sys.platform == "linux" else ()):
            if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def make_forks_cheaper() -> None:
    """Move the heap into huge pages, where Linux can: most of a fork's cost is copying page tables."""
    if not _libc:
        return
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        for addresses, mode, _, _, inode, *name in [line.split() for line in maps]:
            start, end = (int(address, 16) for address in addresses.split("-"))
            if mode == "rw-p" and inode == "0" and name in ([], ["[heap]"]):
                for page in range(-(-start // _HUGE_PAGE) * _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                    _collapse_if_used(page)


def _collapse_if_used(page: int) -> None:
    assert _libc
    where = (ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE))
    resident = ctypes.create_string_buffer(_HUGE_PAGE // mmap.PAGESIZE)
    if _libc.mincore(*where, resident) == 0 and resident.raw.count(1) > len(resident) // 2:
        _libc.madvise(*where, _MADV_COLLAPSE)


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
