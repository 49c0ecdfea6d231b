import sys
from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli import options
from distrepro.cli.status import ExitStatus
from distrepro.text import one_line


@click.command("list")
@options.features
@options.cases
def command(features: Sequence[str], case_folders: Sequence[Path]) -> None:
    """List the cases."""
    catalog = options.open_catalog(case_folders)
    width = max(map(len, catalog.cases))
    for case_id, file in sorted(catalog.cases.items()):
        if file.case.has_any(features):
            click.echo(f"{case_id:<{width}}  {file.case.kind:<6}  {one_line(file.case.title)}")
    sys.exit(ExitStatus.UNDECIDED if catalog.refused else ExitStatus.CLEAR)
