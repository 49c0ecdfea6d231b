"""Limits on size, and the checks that refuse past them."""

import math

from distrepro.errors import UserError

MAX_RANKS = 64
MAX_DEVICES = 64
MAX_KEPT_OUTPUT = 256 * 1024  # bytes of each stream, for each rank and test
MAX_UNPAIRED_CALLS = 100_000  # how far one rank may run ahead before its group goes unchecked
MAX_RESTARTS = 20
MAX_REPEAT = 1000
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
