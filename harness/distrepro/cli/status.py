"""How a command speaks of its own run: notes on standard error, and its exit status."""

from collections.abc import Sequence
from enum import IntEnum

import click

from distrepro.results.model import Result
from distrepro.text import printable


class ExitStatus(IntEnum):
    CLEAR = 0  # nothing to act on
    FINDING = 1
    UNDECIDED = 2  # bad input, or nothing could be decided
    INTERRUPTED = 130  # as a shell reports SIGINT


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def status_of_comparison(found: Sequence[Result], failed: bool) -> ExitStatus:
    """For a run that is held against the recorded results. Skips alone are no success; nothing to do is."""
    if failed:
        return ExitStatus.FINDING if found else ExitStatus.UNDECIDED
    decided = any(result.verdict != "inconclusive" for result in found)
    skipped = any(result.obstacle.says_nothing_of_the_release for result in found)
    return ExitStatus.UNDECIDED if skipped and not decided else ExitStatus.CLEAR
