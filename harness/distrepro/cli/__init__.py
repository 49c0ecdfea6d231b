"""The `distrepro` command: parses arguments and calls the rest. A subcommand is a module's `command`."""

import errno
import importlib
import os
import pkgutil
import sys
from typing import Any

import click

from distrepro.cli.status import ExitStatus, note
from distrepro.errors import UserError

__all__ = ["main"]

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            is_out_of_files = os.strerror(errno.EMFILE) in str(error) and "ulimit" not in str(error)
            note(f"error: {error}" + (". Raise the limit with `ulimit -n`." if is_out_of_files else ""))
            sys.exit(ExitStatus.UNDECIDED)
        except ValueError as error:  # packaging reads a vast version, and fails when it first compares it
            if "for integer string conversion" not in str(error):
                raise
            note(f"error: a version has a number of more than {sys.get_int_max_str_digits():,} digits")
            sys.exit(ExitStatus.UNDECIDED)
        except KeyboardInterrupt:
            note("interrupted")
            sys.exit(ExitStatus.INTERRUPTED)


@click.group(cls=_Commands, commands=[module.command for module in _MODULES if hasattr(module, "command")])
@click.version_option(package_name="distrepro")
def main() -> None:
    """Find which releases have which distributed-training bug, by running them on real ranks.

    Exit status: 0 nothing to act on, 1 a finding, 2 bad input or nothing could be decided.
    """
