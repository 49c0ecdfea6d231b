from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli import options
from distrepro.files import write_atomically
from distrepro.results import storage
from distrepro.results.storage import load_recorded


@click.command("export")
@click.argument("case_id", metavar="ID")
@options.cases
@click.option(
    "--results",
    "result_files",
    multiple=True,
    type=options.FILE,
    help="Name the versions in this results file too.",
)
@click.option("--output", "-o", type=options.FILE, help="Write the script here. [default: standard output]")
def command(
    case_id: str, case_folders: Sequence[Path], result_files: Sequence[Path], output: Path | None
) -> None:
    """Write a case as a script that needs nothing of distrepro."""
    from distrepro.cases.code.export import export_case

    file = options.open_catalog(case_folders).get(case_id)
    own = [result for path in result_files for result in storage.load(path)]
    script = export_case(file, [*load_recorded(), *own], output.name if output else None)
    if output:
        write_atomically(output, script)
    else:
        click.echo(script, nl=False)
