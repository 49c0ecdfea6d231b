import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click
from rich.text import Text

from distrepro.cases.model import CaseFile
from distrepro.cases.runner import CaseRunner, as_run
from distrepro.cli import options
from distrepro.cli.status import ExitStatus, note
from distrepro.environments.repeating import repeated
from distrepro.errors import UserError
from distrepro.ranks.capacity import reserve_open_files
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.options import RankOptions
from distrepro.reports import terminal
from distrepro.results import storage
from distrepro.results.model import Obstacle, Result
from distrepro.text import printable


@click.command("check")
@options.python
@options.case
@options.features
@options.cases
@options.ranks
@options.json_path
@click.option("-v", "--verbose", is_flag=True, help="Show each failure in full.")
def command(
    python: str | None,
    case_ids: Sequence[str],
    features: Sequence[str],
    case_folders: Sequence[Path],
    rank_options: RankOptions,
    json_path: Path | None,
    verbose: bool,
) -> None:
    """Run the cases on an existing environment."""
    reserve_open_files(rank_options.world_size)
    catalog = options.open_catalog(case_folders)
    chosen = [case for case in catalog.select(case_ids) if case.case.has_any(features)]
    if not chosen:
        raise UserError(f"none of those cases has the feature {' or '.join(features)}")
    chosen.sort(key=lambda case: case.package)
    interpreter = Interpreter.checked(python) if python else Interpreter(sys.executable)
    words = ["distrepro", "check", *repeated("--cases", case_folders)]
    words += ["--python", python] if python else []
    found: list[Result] = []
    with CaseRunner(rank_options, note) as runner:
        for number, case in enumerate(chosen, 1):
            result = runner.run(case, interpreter)
            again = [*words, "--case", result.case, *as_run(rank_options, result).words("distrepro")]
            found.append(replace(result, command=shlex.join(again)))
            if result.obstacle is not Obstacle.NOT_INSTALLED:
                why = f": {result.detail}" if result.verdict == "inconclusive" else ""
                note(f"[{number}/{len(chosen)}] {result.case}: {result.verdict}{why}")
            if verbose:
                failures = result.evidence, result.fix_detail, result.workaround_detail
                click.echo(printable("\n\n".join(filter(None, failures))))
            if json_path:
                storage.save(json_path, found)
    _show(found, catalog.cases, are_named=bool(case_ids))
    sys.exit(_status(found, bool(catalog.refused)))


def _show(found: Sequence[Result], cases: Mapping[str, CaseFile], are_named: bool) -> None:
    # Imported here, so that the other commands start without them.
    from distrepro.audit.findings import bugs_by_package, found_by_runs, left_out
    from distrepro.audit.signs import Signs
    from distrepro.reports.advice import advice

    present = [result for result in found if _is_installed(result)]
    if rows := found if are_named else present:
        terminal.print_results(rows)
    bugs = bugs_by_package(storage.load_recorded(), cases)
    findings = list(found_by_runs(present, bugs))
    if lines := advice(findings, Signs(), "the table above has them", left_out(findings, bugs)):
        terminal.print_lines([Text(), *lines[:-1]])


def _is_installed(result: Result) -> bool:
    return bool(result.version) or result.obstacle is not Obstacle.NOT_INSTALLED


def _status(found: Sequence[Result], refused: bool) -> ExitStatus:
    if any(result.verdict == "affected" or result.fix == "broken" for result in found):
        return ExitStatus.FINDING
    # A case whose package is not there cannot harm this environment.
    relevant = [result for result in found if _is_installed(result)]
    if not relevant:
        note("error: none of the cases' packages is installed. Name your environment with --python.")
    # Unlike pytest, this does not excuse a lack of GPUs: the user asked whether NCCL works here.
    counted = [r for r in relevant if not r.obstacle.is_skip or r.obstacle is Obstacle.NO_GPU]
    undecided = any(result.verdict == "inconclusive" for result in counted)
    nothing_decided = all(result.verdict == "inconclusive" for result in relevant)
    return ExitStatus.UNDECIDED if refused or undecided or nothing_decided else ExitStatus.CLEAR
