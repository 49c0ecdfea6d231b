import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from packaging.version import Version

from distrepro.cases.model import CaseFile
from distrepro.cli import options
from distrepro.cli.status import ExitStatus, note
from distrepro.environments.requirements import parse_requirement
from distrepro.errors import UserError
from distrepro.files import checked_output
from distrepro.matrix import recording
from distrepro.matrix.jobs import Selection
from distrepro.matrix.releases import parse_shard, search, targets_of
from distrepro.matrix.scheduler import Scheduler
from distrepro.ranks.options import RankOptions
from distrepro.reports import terminal
from distrepro.results import storage
from distrepro.results.model import Obstacle, Result
from distrepro.results.storage import RECORDED, load_recorded


@click.command("matrix")
@click.argument("package")
@options.versions
@options.git
@options.selection
@options.ranks
@options.jobs
@click.option(
    "--search", "searching", is_flag=True, help="Run only enough to find the boundaries; infer the rest."
)
@options.shard
@options.rerun
@click.option("--record", is_flag=True, help="Add the results to the recorded ones.")
@options.recorded
@options.json_path
def command(
    versions: Sequence[str],
    location: str | None,
    selection: Selection,
    rank_options: RankOptions,
    width: int | None,
    searching: bool,
    shard: str,
    rerun: bool,
    record: bool,
    recorded_folder: Path | None,
    json_path: Path | None,
) -> None:
    """Find which releases of PACKAGE have a bug. Without --versions, it runs them all."""
    package, part = selection.package, parse_shard(shard)
    if location is not None and versions:
        raise UserError("give either --versions or --git")
    if searching and part.step > 1:
        raise UserError("--search needs all the releases, so it cannot go with --shard")
    if record:
        _check_recordable(selection, location, recorded_folder)
    with Scheduler(rank_options, note, width, rerun=rerun) as scheduler:
        targets = targets_of(scheduler.environments(()), package, versions, location)
        listed = [] if location is not None else scheduler.environments(()).index.releases(package)
        published = [release.version for release in listed if not release.yanked]
        if searching:
            found = search(scheduler, targets, selection)
        else:
            found = scheduler.run([job for target in targets[part] for job in selection.jobs(target)])
    _show(
        found,
        published,
        {each.id for each in selection.subjects if isinstance(each, CaseFile) and each.case.intended},
    )
    if json_path:
        storage.save(json_path, found)
    if errors := list(_errors_in_components(selection, found, published)):
        raise UserError("; ".join(errors))
    if found and all(result.verdict == "inconclusive" for result in found):
        note("error: nothing could be decided" + (", so nothing is recorded" if record else ""))
        sys.exit(ExitStatus.UNDECIDED)
    if record and found:
        path = recording.record(recorded_folder or RECORDED, package, found, scheduler.environments(()))
        note(f"recorded in {path}")


def _errors_in_components(
    selection: Selection, found: Sequence[Result], published: Sequence[Version]
) -> Iterator[str]:
    """Where only some releases were run, a component that none of them has gets a note."""
    for case in selection.subjects:
        own = [result for result in found if result.case == case.id]
        if misspelt := next((result for result in own if result.obstacle is Obstacle.COMPONENT), None):
            yield f"{case.id}: {misspelt.detail}"
        elif {result.verdict for result in own} - {"inconclusive"} == {"absent"}:
            if published and {str(version) for version in published} <= {result.version for result in own}:
                yield f"correct the `component` of {case.id}, or its control: no release was found to have it"
            else:
                note(f"{case.id} is absent from all that was run; run more releases to find one that has it")


def _check_recordable(selection: Selection, location: str | None, folder: Path | None) -> None:
    cases = [subject for subject in selection.subjects if isinstance(subject, CaseFile)]
    if location is not None or not cases:
        raise UserError("--record is for cases on releases, not for --git or --script")
    if any(parse_requirement(requirement).url for requirement in selection.chosen):
        raise UserError("--record cannot go with a --with that names an address: others could not repeat it")
    if folder is None and (private := [case.id for case in cases if not case.is_bundled]):
        raise UserError(
            f"{private[0]} is not a bundled case: record it in a folder of your own, with --recorded"
        )
    checked_output(folder or RECORDED)
    load_recorded(folder)  # a damaged file is refused before the run


def _show(found: Sequence[Result], published: Sequence[Version], intended: set[str]) -> None:
    """Every result where they are few; else the ones that need a look."""
    few = len({(result.version, result.commit) for result in found}) <= 3
    if rows := [r for r in found if few or r.verdict == "inconclusive" or "broken" in (r.fix, r.workaround)]:
        terminal.print_results(rows)
        click.echo()
    terminal.print_ranges(found, published, intended)
