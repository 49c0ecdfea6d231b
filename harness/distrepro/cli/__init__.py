"""The `distrepro` command: parses arguments and calls the rest."""

from __future__ import annotations

import signal
import sys
from typing import Any

import click

from distrepro.cli import cases, reports, versions
from distrepro.cli.common import UNDECIDED, note
from distrepro.errors import UserError

__all__ = ["main"]


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            note(f"error: {error}")
            sys.exit(UNDECIDED)
        except KeyboardInterrupt:
            note("interrupted")
            sys.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, commands=[*cases.COMMANDS, *versions.COMMANDS, *reports.COMMANDS])
@click.version_option(package_name="distrepro")
def main() -> None:
    """Find which releases have which distributed-training bug, by running them on real ranks.

    Exit status: 0 nothing to act on, 1 a finding, 2 bad input or nothing could be decided.
    """
