"""`repro` and `nightly`, which hold fresh runs against the recorded results."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli import choices, common
from distrepro.cli.choices import Running
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.matrix.nightly import Planner, chosen_parts, parse_sources
from distrepro.matrix.releases import parse_shard
from distrepro.matrix.repro import both_sides, jobs_repeating, surprises
from distrepro.reports import terminal
from distrepro.reports.nightly import Summary
from distrepro.results import model as results
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.recorded import load_recorded
from distrepro.text import one_line


@click.command()
@click.argument("case_ids", nargs=-1, metavar="[CASE]...")
@common.cases_option
@choices.running_options
@choices.recorded_option
@common.json_option
def repro(
    case_ids: Sequence[str],
    case_folders: Sequence[Path],
    running: Running,
    recorded_folder: Path | None,
    json_path: Path | None,
) -> None:
    """Run each case on its last affected release and on the next one."""
    catalog, recorded = common.open_catalog(case_folders), _load(recorded_folder)
    sides = [(case, both_sides(case, recorded)) for case in catalog.select(case_ids)]
    expected = [(case, result) for case, runs in sides for result in runs]
    choices.check_writable(json_path)
    with running.trials(rerun=True) as trials:
        found = trials.run(jobs_repeating(expected))
    found.sort(key=lambda result: (result.case, ranges.release_version(result)))
    terminal.print_results(found)
    problems = surprises(found, expected) + [
        f"{case.id} has no affected release on record: "
        f"run `distrepro matrix {case.package} --case {case.id} --record`"
        for case, runs in sides
        if not runs
    ]
    for problem in problems:
        common.note(f"error: {one_line(problem, 600)}")
    if json_path:
        results.save(json_path, found)
    _exit(found, failed=bool(problems or catalog.refused))


@click.command()
@click.argument("parts", nargs=-1, metavar="[PART]...")
@click.option(
    "--source",
    "overrides",
    multiple=True,
    metavar="NAME=LOCATION",
    help="A package's git URL[@REF], or the index of torch's or jax's nightly builds.",
)
@common.case_option
@common.cases_option
@choices.running_options
@choices.shard_option
@choices.rerun_option
@choices.recorded_option
@common.json_option
@click.option(
    "--summary", "summary_path", type=click.Path(dir_okay=False, path_type=Path), help="Write Markdown here."
)
def nightly(
    parts: Sequence[str],
    overrides: Sequence[str],
    case_ids: Sequence[str],
    case_folders: Sequence[Path],
    running: Running,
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
    catalog, recorded = common.open_catalog(case_folders), _load(recorded_folder)
    sources, share = parse_sources(overrides, catalog.packages()), parse_shard(shard)
    chosen, cases = chosen_parts(parts, sources), catalog.select(case_ids)
    choices.check_writable(json_path, summary_path)
    summary = Summary(recorded)
    with running.trials(rerun=rerun) as trials:
        planner = Planner(trials.environments(), cases, recorded)
        for part in chosen:
            try:
                jobs = planner.jobs(part, sources)[share]
            except UserError as error:  # one source that is down must not hide what the others say
                summary.add_failure(part, str(error))
            else:
                summary.add(part, trials.run(jobs))
    for refusal in catalog.refused:
        summary.add_failure("cases", str(refusal))
    if summary.results:
        terminal.print_results(summary.results)
        click.echo()
    click.echo(summary.text())
    if json_path:
        results.save(json_path, summary.results)
    if summary_path:
        write_atomically(summary_path, summary.markdown())
    _exit(summary.results, failed=summary.fails)


def _load(folder: Path | None) -> list[Result]:
    if folder and not folder.is_dir():
        raise UserError(f"the folder of recorded results {folder} does not exist")
    return load_recorded(folder)


def _exit(found: Sequence[Result], failed: bool) -> None:
    """Skips alone are no success; a run with nothing to do is one."""
    if any(result.verdict != "inconclusive" for result in found):
        sys.exit(common.FINDING if failed else common.CLEAR)
    skipped = any(result.obstacle in ("no-gpu", "world-size") for result in found)
    sys.exit(common.FINDING if failed and found else common.UNDECIDED if failed or skipped else common.CLEAR)
