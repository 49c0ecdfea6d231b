from pathlib import Path

import click

from distrepro.cli import options
from distrepro.cli.status import note
from distrepro.environments.sources.repository import Repository
from distrepro.errors import UserError
from distrepro.matrix import bisection
from distrepro.matrix.jobs import Selection
from distrepro.matrix.scheduler import Scheduler
from distrepro.ranks.options import RankOptions
from distrepro.results import storage
from distrepro.text import one_line


@click.command("bisect")
@click.argument("package")
@click.option("--git", "url", required=True, metavar="URL", help="The repository. It is only fetched from.")
@click.option("--from", "start", required=True, metavar="REF", help="One end.")
@click.option("--to", "end", required=True, metavar="REF", help="The other end, with another verdict.")
@options.selection
@options.ranks
@options.jobs
@options.rerun
@options.json_path
def command(
    url: str,
    start: str,
    end: str,
    selection: Selection,
    rank_options: RankOptions,
    width: int | None,
    rerun: bool,
    json_path: Path | None,
) -> None:
    """Find the commit of PACKAGE that brought a bug, or fixed it."""
    with Scheduler(rank_options, note, width, rerun=rerun, with_fix=False) as scheduler:
        ends = Repository(url, scheduler.environments(()).cache).commits(start, end)
        found = bisection.bisect(scheduler, ends, selection)
    change = f"{one_line(found.after.case)} goes from {found.before.verdict} to {found.after.verdict}"
    if len(found.first_changed) == 1:
        click.echo(f"{change} at:")
    else:
        click.echo(f"{change} at one of these {len(found.first_changed)}; inconclusive commits hide which:")
    for commit in found.first_changed:
        click.echo(f"  {commit.hash}  {commit.date}  {commit.subject}")
    click.echo(f"{len(found.results)} commits tried")
    if json_path:
        storage.save(json_path, found.results, first_changed=[commit.hash for commit in found.first_changed])
    if not found.finished:
        raise UserError(f"gave up after {bisection.MAX_UNDECIDED_IN_A_ROW} inconclusive commits in a row")
