"""Commands about cases: check, list, show, new and export."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from distrepro.cli import common
from distrepro.cli.common import CLEAR, FINDING, UNDECIDED, note, open_catalog
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.ranks.interpreter import Interpreter
from distrepro.results import model as results
from distrepro.results.model import Result
from distrepro.text import one_line, printable


@click.command()
@click.option("--python", metavar="PATH", help="The environment's Python, or its folder. [default: this one]")
@common.case_option
@common.cases_option
@common.nproc_option
@common.backend_option
@common.repeat_option
@common.json_option
@click.option("-v", "--verbose", is_flag=True, help="Show each failure in full.")
def check(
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
    from distrepro.cases.runner import CaseRunner, RunOptions
    from distrepro.reports.terminal import print_results

    catalog = open_catalog(case_folders)
    chosen = sorted(catalog.select(case_ids), key=lambda case: case.package)
    interpreter = Interpreter.checked(python) if python else Interpreter(sys.executable)
    options = [word for folder in case_folders for word in ("--cases", str(folder))]
    options += ["--python", python] if python else []
    found: list[Result] = []
    with CaseRunner(RunOptions(nproc, backend, repeat=repeat), note) as runner:
        for number, result in enumerate(runner.run(chosen, interpreter), 1):
            command = ["distrepro", "check", *options, "--case", result.case, "--nproc", str(nproc)]
            found.append(replace(result, command=shlex.join(command)))
            if result.obstacle != "not-installed":
                note(f"[{number}/{len(chosen)}] {result.case}: {result.verdict}")
            if verbose:
                click.echo(printable("\n\n".join(filter(None, (result.evidence, result.fix_detail)))))
            if json_path:
                results.save(json_path, found)
    print_results(found)
    sys.exit(_status(found, bool(catalog.refused)))


def _status(found: Sequence[Result], refused: bool) -> int:
    if any(result.verdict == "affected" or result.fix == "broken" for result in found):
        return FINDING
    # A case whose package is not there cannot harm this environment.
    relevant = [result for result in found if result.version or result.obstacle != "not-installed"]
    if not relevant:
        note("error: none of the cases' packages is installed. Name your environment with --python.")
    undecided = any(result.verdict == "inconclusive" and result.obstacle not in _SKIPS for result in relevant)
    nothing_decided = all(result.verdict == "inconclusive" for result in relevant)
    return UNDECIDED if refused or undecided or nothing_decided else CLEAR


_SKIPS = ("not-installed", "world-size")


@click.command("list")
@common.cases_option
def list_cases(case_folders: Sequence[Path]) -> None:
    """List the cases."""
    catalog = open_catalog(case_folders)
    width = max(map(len, catalog.cases))
    for case_id, file in sorted(catalog.cases.items()):
        click.echo(f"{case_id:<{width}}  {file.case.kind:<6}  {one_line(file.case.title)}")
    sys.exit(UNDECIDED if catalog.refused else CLEAR)


@click.command()
@click.argument("case_id", metavar="ID")
@common.cases_option
def show(case_id: str, case_folders: Sequence[Path]) -> None:
    """Describe a case, and say which releases have its bug."""
    from distrepro.results.ranges import describe

    file = open_catalog(case_folders).get(case_id)
    case, recorded = file.case, _recorded(case_id)
    fixes = {
        "bundled": file.fix_line,
        "own": "the case's own `fix()`",
        None: "none; upgrade to a clear release",
    }
    facts = {
        "kind": case.kind,
        "when": case.when,
        "harm": case.harm,
        "symptom": case.symptom,
        "needs": ", ".join([case.package, *case.requires]),
        "releases": describe(recorded) if recorded else "none recorded; `distrepro matrix` finds them",
        "fix": fixes[file.fix],
        "report": case.link,
        "file": str(file.path),
    }
    width = min(shutil.get_terminal_size().columns, 100)
    paragraphs = [textwrap.fill(part, width) for part in printable(file.description).split("\n\n")]
    rows = [f"{name:<9} {one_line(value, 2000)}" for name, value in facts.items() if value]
    click.echo("\n\n".join([f"{case.id}: {one_line(case.title)}", *paragraphs, "\n".join(rows)]))


@click.command()
@click.argument("case_id", metavar="ID")
@click.option(
    "--cases",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write to. [default: repros/ if there is one, else this folder]",
)
def new(case_id: str, folder: Path | None) -> None:
    """Write the skeleton of a new case."""
    from distrepro.cases.catalog import load_catalog
    from distrepro.cases.skeleton import package_of, write_skeleton

    if taken := load_catalog().cases.get(case_id):
        raise UserError(f"the id {case_id} is taken by {taken.path}")
    folder = folder or Path("repros" if os.path.isdir("repros") else ".")
    path = write_skeleton(case_id, folder)
    chosen = shlex.join(["--cases", str(folder), "--case", case_id])
    lines = [
        f"Wrote {path}. Fill in each TODO and both steps. Then run it on a release, or on what is installed:",
        f"  distrepro matrix {package_of(case_id)} --versions ==VERSION {chosen}",
        f"  distrepro check -v {chosen}",
    ]
    click.echo(printable("\n".join(lines)))


@click.command()
@click.argument("case_id", metavar="ID")
@common.cases_option
@click.option(
    "--results",
    "result_files",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Name the versions in this results file too.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the script here. [default: standard output]",
)
def export(
    case_id: str, case_folders: Sequence[Path], result_files: Sequence[Path], output: Path | None
) -> None:
    """Write a case as a script that needs nothing of distrepro."""
    from distrepro.cases.export.script import export_case

    file = open_catalog(case_folders).get(case_id)
    own = [result for path in result_files for result in results.load(path) if result.case == case_id]
    script = export_case(file, [*_recorded(case_id), *own], output.name if output else None)
    if output:
        write_atomically(output, script)
    else:
        click.echo(script, nl=False)


def _recorded(case_id: str) -> list[Result]:
    from distrepro.results.recorded import load_recorded

    return [result for result in load_recorded() if result.case == case_id]


COMMANDS = [check, list_cases, show, new, export]
