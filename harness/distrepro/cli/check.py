import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from distrepro.cases.runner import CaseRunner, RunOptions
from distrepro.cli import options
from distrepro.cli.status import ExitStatus, note
from distrepro.matrix.capacity import reserve_open_files
from distrepro.ranks.interpreter import Interpreter
from distrepro.reports import terminal
from distrepro.results import storage
from distrepro.results.model import Obstacle, Result
from distrepro.text import printable


@click.command("check")
@options.python
@options.case
@options.cases
@options.nproc
@options.backend
@options.repeat
@options.json_path
@click.option("-v", "--verbose", is_flag=True, help="Show each failure in full.")
def command(
    python: str | None,
    case_ids: Sequence[str],
    case_folders: Sequence[Path],
    nproc: int,
    backend: str,
    repeat: int | None,
    json_path: Path | None,
    verbose: bool,
) -> None:
    """Run the cases on an existing environment."""
    reserve_open_files(nproc)
    catalog = options.open_catalog(case_folders)
    chosen = sorted(catalog.select(case_ids), key=lambda case: case.package)
    interpreter = Interpreter.checked(python) if python else Interpreter(sys.executable)
    words = [word for folder in case_folders for word in ("--cases", str(folder))]
    words += ["--python", python] if python else []
    words += ["--repeat", str(repeat)] if repeat else []
    found: list[Result] = []
    with CaseRunner(RunOptions(nproc, backend, repeat=repeat), note) as runner:
        for number, result in enumerate(runner.run(chosen, interpreter), 1):
            command = ["distrepro", "check", *words, "--case", result.case, "--nproc", str(nproc)]
            command += ["--backend", result.environment.get("backend", backend)]
            found.append(replace(result, command=shlex.join(command)))
            if result.obstacle is not Obstacle.NOT_INSTALLED:
                why = f": {result.detail}" if result.verdict == "inconclusive" else ""
                note(f"[{number}/{len(chosen)}] {result.case}: {result.verdict}{why}")
            if verbose:
                failures = result.evidence, result.fix_detail, result.workaround_detail
                click.echo(printable("\n\n".join(filter(None, failures))))
            if json_path:
                storage.save(json_path, found)
    terminal.print_results(found)
    sys.exit(_status(found, bool(catalog.refused)))


def _status(found: Sequence[Result], refused: bool) -> ExitStatus:
    if any(result.verdict == "affected" or result.fix == "broken" for result in found):
        return ExitStatus.FINDING
    # A case whose package is not there cannot harm this environment.
    relevant = [result for result in found if result.version or result.obstacle is not Obstacle.NOT_INSTALLED]
    if not relevant:
        note("error: none of the cases' packages is installed. Name your environment with --python.")
    # Unlike pytest, this does not excuse a lack of GPUs: the user asked whether NCCL works here.
    counted = [r for r in relevant if not r.obstacle.is_skip or r.obstacle is Obstacle.NO_GPU]
    undecided = any(result.verdict == "inconclusive" for result in counted)
    nothing_decided = all(result.verdict == "inconclusive" for result in relevant)
    return ExitStatus.UNDECIDED if refused or undecided or nothing_decided else ExitStatus.CLEAR
