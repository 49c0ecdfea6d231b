"""The commands that only read results: `audit` and `report`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli.common import CLEAR, FINDING, UNDECIDED, cases_option, json_option, note, open_catalog
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.results import model as results_file
from distrepro.results.merging import merge, merge_files
from distrepro.results.recorded import load_recorded

_STANDARD_STREAM = Path("-")


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--results",
    "results_paths",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A results file of your own, beside the recorded ones.",
)
@cases_option
@json_option
def audit(
    files: Sequence[Path], results_paths: Sequence[Path], case_folders: Sequence[Path], json_path: Path | None
) -> None:
    """Look a project's pins up in the recorded results. Runs nothing, and needs no network.

    FILES are requirements files, the output of pip freeze or pip list, uv.lock, poetry.lock, pylock.toml,
    pyproject.toml or environment.yml; - is standard input.
    """
    # Imported here, so that the other commands start without them.
    from distrepro.audit.findings import audit as look_up_files
    from distrepro.reports.audit import print_audit

    _refuse_overwriting(json_path, [*files, *results_paths])
    known = merge([*load_recorded(), *merge_files(results_paths, lambda _: None)[0]])
    paths = [Path("/dev/stdin") if path == _STANDARD_STREAM else path for path in files]
    outcome = look_up_files(paths, known, open_catalog(case_folders).cases)
    print_audit(outcome)
    if json_path:
        results_file.save(json_path, [finding.to_result() for finding in outcome.findings])
    if any(finding.needs_action for finding in outcome.findings):
        sys.exit(FINDING)
    sys.exit(UNDECIDED if {finding.status for finding in outcome.findings} == {"not tested"} else CLEAR)


@click.command()
@click.argument("files", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(["markdown", "html", "json", "osv"]),
    default="markdown",
    show_default=True,
)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    default=_STANDARD_STREAM,
    help="The file to write, or for osv the folder.  [default: standard output]",
)
@cases_option
def report(files: Sequence[Path], form: str, output: Path, case_folders: Sequence[Path]) -> None:
    """Merge results FILES, by default the recorded results, and write them as a report."""
    from distrepro.reports import html, markdown, osv

    if form != "json":  # merging into one of the parts loses nothing
        _refuse_overwriting(output, files)
    results, fields = merge_files(files, note) if files else (merge(load_recorded()), {})
    if not (files or results):
        raise UserError("this distrepro has no recorded results; name a results file")
    if form == "osv":
        if output == _STANDARD_STREAM:
            raise UserError("OSV is one file a case; give --output a folder")
        osv.write(output, results, open_catalog(case_folders).cases)
        return
    if form == "json":
        text = results_file.dumps(results, **fields)
    else:
        render = html.render if form == "html" else markdown.render
        text = render(results, open_catalog(case_folders).cases, fields)
    if output == _STANDARD_STREAM:
        click.echo(text.encode(), nl=False)
    else:
        write_atomically(output, text)


def _refuse_overwriting(output: Path | None, inputs: Sequence[Path]) -> None:
    if output and output.is_file() and any(path.exists() and path.samefile(output) for path in inputs):
        raise UserError(f"{output} is one of the files to read; write to another")


COMMANDS: list[click.Command] = [audit, report]
