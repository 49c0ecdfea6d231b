"""`envs list` and `envs prune`."""

from __future__ import annotations

import datetime

import click

from distrepro.environments import pruning
from distrepro.environments.cache import Cache
from distrepro.reports.terminal import count
from distrepro.text import one_line, printable


@click.group()
def envs() -> None:
    """List and prune the environments that were built."""


@envs.command("list")
def list_() -> None:
    """Show each layer with its size and the day it was last used."""
    cache, total = Cache(), 0
    entries = pruning.entries(cache)
    if entries:
        click.echo(f"{'layer':<14}{'python':<9}{'size':>9}  {'last used':<12}contents")
    for entry in entries:
        size, day = entry.size, datetime.date.fromtimestamp(entry.last_used)
        total += size
        click.echo(
            f"{entry.kind:<14}{entry.python:<9}{_megabytes(size):>9}  {day}  {one_line(entry.label, 70)}"
        )
    click.echo(printable(f"{count(len(entries), 'layer')}, {_megabytes(total)} in {cache.root}"))


@envs.command()
@click.option(
    "--older-than", "days", type=click.IntRange(0, 10**5), default=30, show_default=True, metavar="DAYS"
)
@click.option("--all", "everything", is_flag=True, help="Remove every environment.")
def prune(days: int, everything: bool) -> None:
    """Remove the layers not used for DAYS, and what killed builds left. Saved results stay."""
    removed, freed = pruning.prune(Cache(), float("-inf") if everything else days)
    click.echo(f"removed {count(removed, 'layer')}, {_megabytes(freed)}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
