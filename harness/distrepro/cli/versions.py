"""`matrix` and `bisect`, and the list of all the commands that build environments."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import click
from packaging.version import Version

from distrepro.cases.model import CaseFile
from distrepro.cli import choices, common
from distrepro.cli.choices import Running
from distrepro.cli.envs import envs
from distrepro.cli.regular import nightly, repro
from distrepro.environments import requirements as needs
from distrepro.environments.builder import Environments, Target
from distrepro.environments.index import parse_specifier
from distrepro.environments.repository import Repository, split_ref
from distrepro.errors import UserError
from distrepro.matrix import bisection, recording
from distrepro.matrix.jobs import Subject, is_bundled
from distrepro.matrix.releases import parse_shard, run_all, search
from distrepro.reports import terminal
from distrepro.results import model as results
from distrepro.results.model import Result
from distrepro.results.recorded import RECORDED, load_recorded
from distrepro.text import one_line


@click.command()
@click.argument("package")
@click.option("--versions", metavar="SPECIFIER", help="Such as '>=0.19,<0.20'.  [default: every release]")
@click.option("--git", "location", metavar="URL[@REF]", help="One commit, instead of releases.")
@choices.subject_options
@choices.running_options
@click.option(
    "--search", "searching", is_flag=True, help="Run only enough to find the boundaries; infer the rest."
)
@choices.shard_option
@choices.rerun_option
@click.option("--record", is_flag=True, help="Add the results to the recorded ones.")
@choices.recorded_option
@common.json_option
def matrix(
    package: str,
    versions: str | None,
    location: str | None,
    additions: Sequence[str],
    case_ids: Sequence[str],
    case_folders: Sequence[Path],
    script: Path | None,
    symptom: str | None,
    running: Running,
    searching: bool,
    shard: str,
    rerun: bool,
    record: bool,
    recorded_folder: Path | None,
    json_path: Path | None,
) -> None:
    """Find which releases of PACKAGE have a bug."""
    package, part = needs.package_name(package), parse_shard(shard)
    if location is not None and versions is not None:
        raise UserError("give either --versions or --git")
    if searching and part.step > 1:
        raise UserError("--search needs all the releases, so it cannot go with --shard")
    subjects = choices.subjects_of(package, common.open_catalog(case_folders), case_ids, script, symptom)
    chosen = needs.checked_additions(additions, package)
    if record:
        _check_recordable(subjects, location, chosen, recorded_folder)
    choices.check_writable(json_path)
    with running.trials(rerun=rerun) as trials:
        targets, published = _targets(trials.environments(), package, versions, location)
        found = (search if searching else run_all)(trials, targets[part], subjects, chosen)
    _show(found, published)
    if json_path:
        results.save(json_path, found)
    if found and all(result.verdict == "inconclusive" for result in found):
        common.note("error: nothing could be decided" + (", so nothing is recorded" if record else ""))
        sys.exit(common.UNDECIDED)
    for case in sorted({result.case for result in found}):
        if all(result.verdict == "absent" for result in found if result.case == case):
            common.note(
                f"{case} is absent from all that was run; if that is unexpected, check its `component`"
            )
    if record and found:
        path = recording.record(recorded_folder or RECORDED, package, found, trials.environments())
        common.note(f"recorded in {path}")


def _check_recordable(
    subjects: Sequence[Subject], location: str | None, chosen: Sequence[str], folder: Path | None
) -> None:
    cases = [subject for subject in subjects if isinstance(subject, CaseFile)]
    if location is not None or not cases:
        raise UserError("--record is for cases on releases, not for --git or --script")
    if any(needs.parse_requirement(requirement).url for requirement in chosen):
        raise UserError("--record cannot go with a --with that names an address: others could not repeat it")
    if folder is None and (private := [case.id for case in cases if not is_bundled(case)]):
        raise UserError(
            f"{private[0]} is not a bundled case: record it in a folder of your own, with --recorded"
        )
    choices.check_writable(folder or RECORDED)
    load_recorded(folder)  # a damaged file is refused before the run


def _targets(
    environments: Environments, package: str, versions: str | None, location: str | None
) -> tuple[list[Target], list[Version]]:
    """What to run on, and the releases that exist."""
    if location is not None:
        url, ref = split_ref(location)
        return [
            Target(package, commit=commit) for commit in Repository(url, environments.cache).commits(ref)
        ], []
    selected = environments.index.select(package, parse_specifier(versions or ""))
    published = [release.version for release in environments.index.releases(package) if not release.yanked]
    return [Target(package, version) for version in selected], published


def _show(found: Sequence[Result], published: Sequence[Version]) -> None:
    """Every result where they are few; else the ones that need a look."""
    few = len({(result.version, result.commit) for result in found}) <= 3
    if rows := [
        result for result in found if few or result.verdict == "inconclusive" or result.fix == "broken"
    ]:
        terminal.print_results(rows)
        click.echo()
    terminal.print_ranges(found, published)


@click.command()
@click.argument("package")
@click.option("--git", "url", required=True, metavar="URL", help="The repository. It is only fetched from.")
@click.option("--from", "start", required=True, metavar="REF", help="One end.")
@click.option("--to", "end", required=True, metavar="REF", help="The other end, with another verdict.")
@choices.subject_options
@choices.running_options
@choices.rerun_option
@common.json_option
def bisect(
    package: str,
    url: str,
    start: str,
    end: str,
    additions: Sequence[str],
    case_ids: Sequence[str],
    case_folders: Sequence[Path],
    script: Path | None,
    symptom: str | None,
    running: Running,
    rerun: bool,
    json_path: Path | None,
) -> None:
    """Find the commit of PACKAGE that brought a bug, or fixed it."""
    package = needs.package_name(package)
    subjects = choices.subjects_of(package, common.open_catalog(case_folders), case_ids, script, symptom)
    chosen = needs.checked_additions(additions, package)
    choices.check_writable(json_path)
    with running.trials(rerun=rerun, with_fix=False) as trials:
        ends = Repository(url, trials.environments().cache).commits(start, end)
        found = bisection.bisect(trials, package, ends, subjects, chosen)
    change = f"{one_line(found.after.case)} goes from {found.before.verdict} to {found.after.verdict}"
    if len(found.first_changed) == 1:
        click.echo(f"{change} at:")
    else:
        click.echo(f"{change} at one of these {len(found.first_changed)}; inconclusive commits hide which:")
    for commit in found.first_changed:
        click.echo(f"  {commit.hash}  {commit.date}  {commit.subject}")
    click.echo(f"{len(found.results)} commits tried")
    if json_path:
        results.save(json_path, found.results, first_changed=[commit.hash for commit in found.first_changed])
    if not found.finished:
        raise UserError(f"gave up after {bisection.MAX_UNDECIDED_IN_A_ROW} inconclusive commits in a row")


COMMANDS: list[click.Command] = [matrix, bisect, repro, nightly, envs]
