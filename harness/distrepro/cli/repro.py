import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from distrepro.cli import options
from distrepro.cli.status import note, status_of_comparison
from distrepro.grouping import grouped
from distrepro.matrix.repro import FIRST, Run, jobs_repeating, large_download, place_of, plan_runs, surprises
from distrepro.matrix.scheduler import Scheduler
from distrepro.ranks.limits import checked_count
from distrepro.ranks.options import RankOptions
from distrepro.reports import terminal
from distrepro.results import storage
from distrepro.results.model import Result
from distrepro.results.setups import backend_of
from distrepro.text import count, one_line
from distrepro.versions import checked_version


@click.command("repro")
@click.argument("case_ids", nargs=-1, metavar="[CASE]...")
@click.option("--all", "every", is_flag=True, help="Also the runs that need another torch or JAX.")
@options.cases
@options.ranks
@options.jobs
@options.recorded
@options.json_path
def command(
    case_ids: Sequence[str],
    every: bool,
    case_folders: Sequence[Path],
    rank_options: RankOptions,
    width: int | None,
    recorded_folder: Path | None,
    json_path: Path | None,
) -> None:
    """Run each case on its last affected release and on the next one.

    Each runs on the backend and the number of ranks that were recorded, unless you give others.
    """
    catalog, recorded = options.open_catalog(case_folders), options.open_recorded(recorded_folder)
    plan = plan_runs(catalog.select(case_ids), recorded, rank_options, named=bool(case_ids), every=every)
    found = []
    in_order = sorted(plan.runs, key=_comes_later)
    for run_options, runs in grouped(in_order, lambda run: _as_recorded(rank_options, run[1])).items():
        jobs = [job for batch in grouped(runs, _comes_later).values() for job in jobs_repeating(batch)]
        with Scheduler(run_options, note, width, rerun=True) as scheduler:
            found += scheduler.run(jobs)
    found.sort(key=place_of)
    terminal.print_results(found)
    if plan.left_out:
        note(_what_all_adds(plan.left_out))
    problems = surprises(found, plan.runs) + [
        f"{case.id} has no affected release on record: "
        f"run `distrepro matrix {case.package} --case {case.id} --record`"
        for case in plan.unrecorded
    ]
    for problem in problems:
        note(f"error: {one_line(problem, 600)}")
    if json_path:
        storage.save(json_path, found)
    sys.exit(status_of_comparison(found, failed=bool(problems or catalog.refused)))


def _comes_later(run: Run) -> bool:
    return run[0].id not in FIRST


def _what_all_adds(runs: Sequence[Run]) -> str:
    cases = count(len({case.id for case, _ in runs}), "case")
    by_name = grouped(sorted({large_download(result) for _, result in runs}), lambda each: each[0])
    releases = [
        f"{name} {', '.join(sorted((version for _, version in own if version), key=checked_version))}"
        for name, own in by_name.items()
    ]
    return f"--all would add {count(len(runs), 'run')} of {cases}, and install {' and '.join(releases)}."


def _as_recorded(given: RankOptions, result: Result) -> RankOptions:
    backend = click.get_current_context().params["backend"] or backend_of(result)
    nproc = given.nproc or checked_count(result.world_size, "a recorded world_size")
    return replace(given, nproc=nproc, backend=backend)
