from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import click

from distrepro.cli import options
from distrepro.files import refuse_overwriting, write_atomically
from distrepro.results import storage
from distrepro.results.storage import load_recorded


@click.command("export")
@click.argument("case_id", metavar="ID")
@click.option(
    "--format",
    "form",
    type=click.Choice(["script", "test", "report"]),
    default="script",
    show_default=True,
    help="A script for torchrun, a test for pytest, or the Markdown of a bug report.",
)
@options.cases
@click.option(
    "--results",
    "result_files",
    multiple=True,
    type=options.FILE,
    help="Name the versions in this results file too.",
)
@click.option("--output", "-o", type=options.FILE, help="Write it here. [default: standard output]")
def command(
    case_id: str,
    form: Literal["script", "test", "report"],
    case_folders: Sequence[Path],
    result_files: Sequence[Path],
    output: Path | None,
) -> None:
    """Write a case in a form for its maintainers, which needs nothing of distrepro. Nothing is sent."""
    from distrepro.cases.code.export import export_case
    from distrepro.reports import bug_report

    file = options.open_catalog(case_folders).get(case_id)
    own = [result for path in result_files for result in storage.load(path)]
    results = [*load_recorded(), *own]
    if form == "report":
        text = bug_report.render(file, results)
    else:
        text = export_case(file, results, form, output.name if output else None)
    refuse_overwriting(output, [file.path, *result_files])
    if output:
        write_atomically(output, text)
    else:
        click.echo(text, nl=False)
