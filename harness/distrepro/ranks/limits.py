"""Limits on size, and the checks that refuse past them."""

import math
import os
import resource

from distrepro.errors import UserError

MAX_RANKS = 64
MAX_DEVICES = 64
MAX_KEPT_OUTPUT = 256 * 1024  # bytes of each stream, for each rank and test
MAX_UNPAIRED_CALLS = 100_000  # how far one rank may run ahead before its group goes unchecked
MAX_RESTARTS = 20
DEFAULT_RANKS = 2
DEFAULT_TIMEOUT = 120.0
START_TIMEOUT = 600.0  # imports, collection and joining the group


def checked_count(value: object, name: str, most: int = MAX_RANKS) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise UserError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
    return value


def checked_seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UserError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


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
