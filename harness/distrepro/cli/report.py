from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli import options
from distrepro.cli.status import note
from distrepro.errors import UserError
from distrepro.files import refuse_overwriting, write_atomically
from distrepro.results import storage
from distrepro.results.merging import merge, merge_files
from distrepro.results.storage import load_recorded


@click.command("report")
@click.argument("files", nargs=-1, type=options.PATH)
@click.option(
    "--format",
    "form",
    type=click.Choice(["markdown", "html", "json", "osv"]),
    default="markdown",
    show_default=True,
)
@click.option(
    "--output",
    type=options.PATH,
    default=options.STANDARD_STREAM,
    help="The file to write, or for osv the folder.  [default: standard output]",
)
@options.cases
def command(files: Sequence[Path], form: str, output: Path, case_folders: Sequence[Path]) -> None:
    """Merge results FILES, by default the recorded results, and write them as a report."""
    from distrepro.reports import html, markdown, osv

    if form != "json":  # merging into one of the parts loses nothing
        refuse_overwriting(output, files)
    results, fields = merge_files(files, note) if files else (merge(load_recorded()), {})
    if not (files or results):
        raise UserError("this distrepro has no recorded results; name a results file")
    if form == "osv":
        if output == options.STANDARD_STREAM:
            raise UserError("OSV is one file a case; give --output a folder")
        osv.write(output, results, options.open_catalog(case_folders).cases)
        return
    if form == "json":
        text = storage.dumps(results, **fields)
    else:
        render = html.render if form == "html" else markdown.render
        text = render(results, options.open_catalog(case_folders).cases, fields)
    if output == options.STANDARD_STREAM:
        click.echo(text.encode(), nl=False)
    else:
        write_atomically(output, text)
