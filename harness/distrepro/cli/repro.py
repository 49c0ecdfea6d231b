import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
from click.core import ParameterSource

from distrepro.cases.runner import RunOptions
from distrepro.cli import options
from distrepro.cli.status import note, status_of_comparison
from distrepro.files import check_writable
from distrepro.grouping import grouped
from distrepro.matrix.repro import both_sides, jobs_repeating, surprises
from distrepro.ranks.limits import checked_count
from distrepro.reports import terminal
from distrepro.results import ranges, storage
from distrepro.results.model import Result
from distrepro.results.setups import backend_of
from distrepro.text import one_line


@click.command("repro")
@click.argument("case_ids", nargs=-1, metavar="[CASE]...")
@options.cases
@options.running
@options.recorded
@options.json_path
def command(
    case_ids: Sequence[str],
    case_folders: Sequence[Path],
    open_scheduler: options.OpenScheduler,
    recorded_folder: Path | None,
    json_path: Path | None,
) -> None:
    """Run each case on its last affected release and on the next one.

    Each runs on the backend and the number of ranks that were recorded, unless you give others.
    """
    catalog, recorded = options.open_catalog(case_folders), options.open_recorded(recorded_folder)
    sides = [(case, both_sides(case, recorded, open_scheduler.options)) for case in catalog.select(case_ids)]
    expected = [(case, result) for case, runs in sides for result in runs]
    check_writable(json_path)
    found = []
    for run_options, runs in grouped(
        expected, lambda run: _as_recorded(open_scheduler.options, run[1])
    ).items():
        with replace(open_scheduler, options=run_options)(rerun=True) as scheduler:
            found += scheduler.run(jobs_repeating(runs))
    found.sort(key=lambda result: (result.case, ranges.release_version(result)))
    terminal.print_results(found)
    problems = surprises(found, expected) + [
        f"{case.id} has no affected release on record: "
        f"run `distrepro matrix {case.package} --case {case.id} --record`"
        for case, runs in sides
        if not runs
    ]
    for problem in problems:
        note(f"error: {one_line(problem, 600)}")
    if json_path:
        storage.save(json_path, found)
    sys.exit(status_of_comparison(found, failed=bool(problems or catalog.refused)))


def _as_recorded(given: RunOptions, result: Result) -> RunOptions:
    source = click.get_current_context().get_parameter_source
    if source("backend") is ParameterSource.DEFAULT:
        given = replace(given, backend=backend_of(result))
    if source("nproc") is ParameterSource.DEFAULT:
        given = replace(given, world_size=checked_count(result.world_size, "a recorded world_size"))
    return given
