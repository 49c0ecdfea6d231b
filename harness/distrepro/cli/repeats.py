"""An option that takes one value keeps the last. That must never drop the others in silence."""

from collections import Counter
from collections.abc import Sequence

import click

from distrepro.cli.status import note


def check_repeats(command: click.Command, arguments: Sequence[str]) -> None:
    context = click.Context(command, resilient_parsing=True)
    _, _, given = command.make_parser(context).parse_args(list(arguments))
    for option, times in Counter(given).items():
        if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            note(f"{max(option.opts, key=len)} is given {times} times, and only the last counts")
