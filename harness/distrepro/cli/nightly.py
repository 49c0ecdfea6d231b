import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli import options
from distrepro.cli.status import note, status_of_comparison
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.hunting import catalog as hunt_catalog
from distrepro.hunting.hunter import Hunter, HuntSettings, new_seed
from distrepro.hunting.search import Budget
from distrepro.matrix.nightly import Planner, chosen_parts, parse_sources
from distrepro.matrix.releases import parse_shard
from distrepro.matrix.scheduler import Scheduler
from distrepro.ranks.options import RankOptions
from distrepro.reports import hunts as hunt_reports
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
@options.ranks
@options.jobs
@options.shard
@options.rerun
@click.option(
    "--hunt-seconds",
    type=click.IntRange(0, 24 * 3600),
    default=300,
    show_default=True,
    metavar="S",
    help="For each hunt on a main or a nightly build; 0 runs none.",
)
@options.recorded
@options.json_path
@options.output("--summary", "summary_path", type=options.FILE, help="Write Markdown here.")
def command(
    parts: Sequence[str],
    overrides: Sequence[str],
    case_ids: Sequence[str],
    case_folders: Sequence[Path],
    rank_options: RankOptions,
    width: int | None,
    shard: str,
    rerun: bool,
    hunt_seconds: int,
    recorded_folder: Path | None,
    json_path: Path | None,
    summary_path: Path | None,
) -> None:
    """Run the cases on what is newer than the recorded results, and name what changed.

    A PART is a package (its git main), `torch` or `jax` (their nightly builds), `releases` (those not yet
    recorded) or `recorded` (the full matrix again). By default, all but `recorded` run. A package's hunts run
    too, with a new seed; what they find does not fail the run.
    """
    catalog, recorded = options.open_catalog(case_folders), options.open_recorded(recorded_folder)
    sources, share = parse_sources(overrides, catalog.packages()), parse_shard(shard)
    chosen, cases = chosen_parts(parts, sources), catalog.select(case_ids)
    hunter = Hunter(HuntSettings(new_seed(), Budget(hunt_seconds), cases, width), note)
    # Hunts are no cases, cannot be shared out, and run on CPU.
    hunts_too = hunt_seconds and not (case_ids or share.start or rank_options.backend == "nccl")
    summary = Summary(recorded, hunter.reports)
    with Scheduler(rank_options, note, width, rerun=rerun) as scheduler:
        planner = Planner(scheduler.environments(()), cases, recorded)
        for part in chosen:
            try:
                jobs = planner.jobs(part, sources)[share]
                hunts = [
                    hunt for hunt in hunt_catalog.load_hunts().values() if hunts_too and hunt.package == part
                ]
                targets = [planner.newest(part, sources)] if hunts else []
            except (UserError, OSError) as error:  # a source that is down must not hide what the others say
                summary.add_failure(part, str(error))
            else:
                summary.add(part, scheduler.run(jobs))
                for (target, indexes), hunt in itertools.product(targets, hunts):
                    hunter.on_target(hunt, target, scheduler.environments(indexes), ())
    for refusal in catalog.refused:
        summary.add_failure("cases", str(refusal))
    if summary.results:
        terminal.print_results(summary.results)
        click.echo()
    if hunter.reports:
        hunt_reports.print_reports(hunter.reports)
        click.echo()
    click.echo(summary.text())
    if json_path:
        hunted = {"candidates": hunter.candidates_as_json()} if hunter.reports else {}
        storage.save(json_path, summary.results, **hunted)
    if summary_path:
        write_atomically(summary_path, summary.markdown())
    sys.exit(status_of_comparison(summary.results, failed=summary.fails))
