"""How much this machine can run at once: its cores, and its limit on open files."""

import os
import resource

from distrepro.errors import UserError
from distrepro.text import count

# Open files: for the installers, for a job's zygotes, and for each of its ranks.
_SHARED, _PER_JOB, _PER_RANK = 24, 20, 10


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_width(world_size: int) -> int:
    """Imports keep one core busy, not one a rank, so even two cores take two jobs."""
    return min(cores(), max(2, cores() // world_size), 8)


def default_hunt_width() -> int:
    """An example's ranks mostly wait for each other, so that they keep less than one core busy."""
    return min(cores() + 1, 16)


def reserve_open_files(world_size: int, width: int = 1) -> int:
    """Raises this process's limit for `width` jobs as far as it may, and returns how many then fit."""
    per_job = _PER_JOB + _PER_RANK * world_size
    wanted = _SHARED + width * per_job
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return width
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if limit < _SHARED + per_job:
        raise UserError(
            f"too few open files: the limit is {limit}, and a run on {count(world_size, 'rank')} needs "
            f"{_SHARED + per_job}. Raise it with `ulimit -n`."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return (limit - _SHARED) // per_job


def check_descriptors(needed: int, purpose: str) -> None:
    """Running out halfway would show as some other fault, here or in a process that inherits the limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/dev/fd"))
    except OSError:  # not even one is left, or there is no such folder to count them in
        used = limit if os.path.isdir("/dev/fd") else 0
    if limit != resource.RLIM_INFINITY and used + needed > limit:
        raise UserError(
            f"too few file descriptors: {purpose} needs {needed} beside the {used} in use, "
            f"and the limit is {limit}. Raise it with `ulimit -n`."
        )
