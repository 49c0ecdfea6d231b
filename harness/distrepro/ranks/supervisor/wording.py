"""Phrases that several reports share."""

import itertools
import signal
from collections.abc import Iterable


def ending(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    try:
        return f"{signal.Signals(-code).name} ({signal.strsignal(-code)})"
    except ValueError:
        return f"signal {-code}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    parts = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}"
