"""Makes what a fork inherits from the imports as it would be in a fresh interpreter."""

import contextlib
import fcntl
import os
import random
import stat
import sys
from collections.abc import Callable, Sequence
from typing import Any

from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap

_seeded: dict[str, Any] = {}
_files: list[int] = []
stock_takers: list[Callable[[], None]] = []  # a program's own


def watch_seeding() -> None:
    def seed(unwatched: Any, *arguments: Any, **keywords: Any) -> None:
        _seeded["random"] = None
        unwatched(*arguments, **keywords)

    wrap(random, "seed", seed)
    when_imported("torch", lambda torch: _seeded.update(torch=torch.initial_seed()))


def take_stock() -> None:
    """After the imports, and before the first fork."""
    if "random" in _seeded:
        _seeded["random"] = random.getstate()
    for take in stock_takers:
        take()
    _files[:] = open_files(os.O_RDONLY, os.O_RDWR)


def open_files(*modes: int, kinds: Sequence[int] = (stat.S_IFREG,)) -> list[int]:
    """Their descriptors, beyond the standard streams."""
    found = []
    for fd in map(int, os.listdir("/proc/self/fd") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError):  # the listing's own, which is closed by now
            mode = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if fd > 2 and mode in modes and stat.S_IFMT(os.fstat(fd).st_mode) in kinds:
                found.append(fd)
    return found


def reopen_files(fds: Sequence[int] = _files) -> None:
    """Forks share a file's offset, so that one rank's read would move the others'."""
    for fd in fds:
        with contextlib.suppress(OSError):  # closed since, or no longer ours to open
            kept = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK)
            own = os.open(f"/proc/self/fd/{fd}", kept)
            try:
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
            finally:
                os.close(own)


def restore_generators() -> None:
    """Unseeded generators differ between fresh interpreters, and seeded ones do not. Keep both so.

    Ranks that shared an accidental seed would hide a missing broadcast of the initial weights.
    """
    if _seeded.get("random"):
        random.setstate(_seeded["random"])
    torch = sys.modules.get("torch")
    if torch and torch.initial_seed() == _seeded.get("torch"):
        torch.default_generator.seed()
    numpy_random = sys.modules.get("numpy.random")
    # `numpy.random.seed` drops the generator's seed sequence.
    if numpy_random and getattr(numpy_random.mtrand._rand._bit_generator, "_seed_seq", None):
        numpy_random.seed()
