"""How much memory a run may take, and how much it has taken. Only Linux tells."""

import contextlib
import mmap
import os
import re
from pathlib import Path

from distrepro.installation.fair_clock import threads_of

_SHARE_OF_FREE = 0.8
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_limit() -> int | None:
    limits = [_kilobytes(Path("/proc/meminfo"), "MemAvailable")]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is none, or it says "max"
            limits.append(int(Path(path).read_text()))
    return int(min(limits) * _SHARE_OF_FREE) or None


def exceeds(limit: int) -> bool:
    """Of this process's descendants. Forks share pages, which takes longer to count and so comes second."""
    threads = {name for name, _ in threads_of(os.getpid())}
    folders = [Path("/proc", name) for name in os.listdir("/proc") if name in threads]  # it lists no thread
    return (
        sum(map(_resident, folders)) > limit
        and sum(_kilobytes(each / "smaps_rollup", "Pss_Anon") for each in folders) > limit
    )


def _resident(process: Path) -> int:
    with contextlib.suppress(OSError):  # it has ended
        return int((process / "statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0


def _kilobytes(path: Path, name: str) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{name}:\s+(\d+)", path.read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return 0
