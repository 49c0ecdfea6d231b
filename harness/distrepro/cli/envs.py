import datetime

import click

from distrepro.environments.cache import Cache, size_of
from distrepro.text import count, one_line, printable


@click.group("envs")
def command() -> None:
    """List and prune the environments that were built."""


@command.command("list")
def list_() -> None:
    """Show each layer with its size and the day it was last used."""
    cache, total = Cache(), 0
    if layers := cache.layers():
        click.echo(f"{'layer':<14}{'python':<9}{'size':>9}  {'last used':<12}contents")
    for layer in layers:
        size, day = size_of(layer.folder), datetime.date.fromtimestamp(layer.last_used)
        python, label = layer.facts.get("python", ""), one_line(layer.facts["label"], 70)
        total += size
        click.echo(f"{layer.kind:<14}{python:<9}{_megabytes(size):>9}  {day}  {label}")
    click.echo(printable(f"{count(len(layers), 'layer')}, {_megabytes(total)} in {cache.root}"))


@command.command()
@click.option(
    "--older-than", "days", type=click.IntRange(0, 10**5), default=30, show_default=True, metavar="DAYS"
)
@click.option("--all", "everything", is_flag=True, help="Remove every environment.")
def prune(days: int, everything: bool) -> None:
    """Remove the layers not used for DAYS, and what killed builds left. Saved results stay."""
    removed, freed = Cache().prune(float("-inf") if everything else days)
    click.echo(f"removed {count(removed, 'layer')}, {_megabytes(freed)}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
