import sys
from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli import options
from distrepro.cli.status import status_of_comparison
from distrepro.errors import UserError
from distrepro.files import check_writable, write_atomically
from distrepro.matrix.nightly import Planner, chosen_parts, parse_sources
from distrepro.matrix.releases import parse_shard
from distrepro.reports import terminal
from distrepro.reports.nightly import Summary
from distrepro.results import storage


@click.command("nightly")
@click.argument("parts", nargs=-1, metavar="[PART]...")
@click.option(
    "--source",
    "overrides",
    multiple=True,
    metavar="NAME=LOCATION",
    help="A package's git URL[@REF], or the index of torch's or jax's nightly builds.",
)
@options.case
@options.cases
@options.running
@options.shard
@options.rerun
@options.recorded
@options.json_path
@click.option("--summary", "summary_path", type=options.FILE, help="Write Markdown here.")
def command(
    parts: Sequence[str],
    overrides: Sequence[str],
    case_ids: Sequence[str],
    case_folders: Sequence[Path],
    open_scheduler: options.OpenScheduler,
    shard: str,
    rerun: bool,
    recorded_folder: Path | None,
    json_path: Path | None,
    summary_path: Path | None,
) -> None:
    """Run the cases on what is newer than the recorded results, and name what changed.

    A PART is a package (its git main), `torch` or `jax` (their nightly builds), `releases` (those not yet
    recorded) or `recorded` (the full matrix again). By default, all but `recorded` run.
    """
    catalog, recorded = options.open_catalog(case_folders), options.open_recorded(recorded_folder)
    sources, share = parse_sources(overrides, catalog.packages()), parse_shard(shard)
    chosen, cases = chosen_parts(parts, sources), catalog.select(case_ids)
    check_writable(json_path, summary_path)
    summary = Summary(recorded)
    with open_scheduler(rerun=rerun) as scheduler:
        planner = Planner(scheduler.environments(), cases, recorded)
        for part in chosen:
            try:
                jobs = planner.jobs(part, sources)[share]
            except UserError as error:  # one source that is down must not hide what the others say
                summary.add_failure(part, str(error))
            else:
                summary.add(part, scheduler.run(jobs))
    for refusal in catalog.refused:
        summary.add_failure("cases", str(refusal))
    if summary.results:
        terminal.print_results(summary.results)
        click.echo()
    click.echo(summary.text())
    if json_path:
        storage.save(json_path, summary.results)
    if summary_path:
        write_atomically(summary_path, summary.markdown())
    sys.exit(status_of_comparison(summary.results, failed=summary.fails))
