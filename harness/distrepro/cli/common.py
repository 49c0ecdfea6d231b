"""Options and output that several commands share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cases.catalog import Catalog, load_catalog
from distrepro.ranks.limits import MAX_RANKS, MAX_REPEAT
from distrepro.text import printable

CLEAR, FINDING, UNDECIDED = 0, 1, 2

case_option = click.option("--case", "case_ids", multiple=True, metavar="ID", help="Only this case.")
cases_option = click.option(
    "--cases",
    "case_folders",
    multiple=True,
    type=click.Path(path_type=Path),
    envvar="DISTREPRO_CASES",
    help="A folder of your own cases, beside the bundled ones.",
)
json_option = click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the results here."
)
nproc_option = click.option(
    "--nproc", type=click.IntRange(1, MAX_RANKS), default=2, show_default=True, help="Number of ranks."
)
backend_option = click.option(
    "--backend", type=click.Choice(["auto", "gloo", "nccl"]), default="auto", show_default=True
)
repeat_option = click.option(
    "--repeat", type=click.IntRange(1, MAX_REPEAT), help="Run each trigger this often, for a racy bug."
)


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def open_catalog(folders: Sequence[Path]) -> Catalog:
    catalog = load_catalog(folders)
    for error in catalog.refused:
        note(f"refused: {error}")
    return catalog
