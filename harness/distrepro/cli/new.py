import os
import shlex
from pathlib import Path

import click

from distrepro.cases.catalog import load_catalog
from distrepro.cases.reading import BUNDLED
from distrepro.cases.skeleton import package_of, write_skeleton
from distrepro.cli import options
from distrepro.errors import UserError
from distrepro.text import printable


@click.command("new")
@click.argument("case_id", metavar="ID")
@click.option(
    "--cases",
    "folder",
    type=options.FOLDER,
    help="The folder to write to. [default: repros/ if there is one, else this folder]",
)
def command(case_id: str, folder: Path | None) -> None:
    """Write the skeleton of a new case."""
    if taken := load_catalog().cases.get(case_id):
        raise UserError(f"the id {case_id} is taken by {taken.path}")
    folder = folder or _usual_folder(case_id)
    path = write_skeleton(case_id, folder)
    chosen = shlex.join(["--cases", str(folder), "--case", case_id])
    lines = [
        f"Wrote {path}. Fill in each TODO and both steps. Then run it on a release, or on what is installed:",
        f"  distrepro matrix {package_of(case_id)} --versions ==VERSION {chosen}",
        f"  distrepro check -v {chosen}",
    ]
    click.echo(printable("\n".join(lines)))


def _usual_folder(case_id: str) -> Path:
    """Only distrepro's own checkout has a folder for each package."""
    if Path("repros").resolve() == BUNDLED:
        return Path("repros", package_of(case_id).replace("-", "_"))
    return Path("repros" if os.path.isdir("repros") else ".")
