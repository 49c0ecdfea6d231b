"""Options that several commands share."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from distrepro.cases.catalog import Catalog, load_catalog
from distrepro.cases.features import FEATURES
from distrepro.cases.script import Script
from distrepro.cli.status import note
from distrepro.environments.requirements import checked_additions, package_name
from distrepro.errors import UserError
from distrepro.files import checked_output
from distrepro.matrix.jobs import Selection, Subject
from distrepro.matrix.scheduler import MAX_JOBS
from distrepro.ranks.options import FLAGS, read_options
from distrepro.results.model import Result
from distrepro.results.storage import load_recorded

Command = Callable[..., None]

PATH = click.Path(path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
STANDARD_STREAM = Path("-")

case = click.option("--case", "case_ids", multiple=True, metavar="ID", help="Only this case.")
features = click.option(
    "--feature",
    "features",
    multiple=True,
    type=click.Choice(list(FEATURES), case_sensitive=False),
    metavar="NAME",
    help=f"Only the cases with one of these features: {', '.join(FEATURES)}.",
)
cases = click.option(
    "--cases",
    "case_folders",
    multiple=True,
    type=PATH,
    envvar="DISTREPRO_CASES",
    help="A folder of your own cases, beside the bundled ones.",
)
python = click.option(
    "--python", metavar="PATH", help="The environment's Python, or its folder. [default: this one]"
)
versions = click.option(
    "--versions", multiple=True, metavar="SPECIFIER", help="Releases, such as '>=0.19,<0.20'. Several add up."
)
git = click.option("--git", "location", metavar="URL[@REF]", help="One commit, instead of releases.")
output = partial(click.option, callback=lambda context, option, path: checked_output(path))
json_path = output("--json", "json_path", type=FILE, help="Write the results here.")
additions = click.option(
    "--with",
    "additions",
    multiple=True,
    metavar="REQUIREMENT",
    help="Install or pin this too, torch included.",
)
rerun = click.option("--rerun", is_flag=True, help="Ignore saved results.")
shard = click.option("--shard", default="1/1", metavar="I/N", help="Run only the Ith of N parts.")
recorded = click.option(
    "--recorded",
    "recorded_folder",
    type=FOLDER,
    help="A folder of your own recorded results, instead of the bundled ones.",
)
_script = click.option("--script", type=PATH, help="A bug report's torchrun script, instead of cases.")
_symptom = click.option("--symptom", metavar="REGEX", help="What the script's failure says of the bug.")
jobs = click.option(
    "--jobs",
    "width",
    type=click.IntRange(1, MAX_JOBS),
    help="How many run side by side.  [default: by cores]",
)


def ranks(command: Command) -> Command:
    """Adds the options that say how ranks run, and passes them on as `rank_options`."""
    offered = {flag.distrepro: (name, flag) for name, flag in FLAGS.items() if flag.distrepro}

    @wraps(command)
    def gathered(**given: Any) -> None:
        texts = {spelling: given.pop(name) for spelling, (name, _) in offered.items()}
        command(rank_options=read_options("distrepro", texts.get), **given)

    for spelling, (name, flag) in reversed(offered.items()):
        metavar = flag.kind.metavar if flag.kind else None
        click.option(spelling, name, metavar=metavar, is_flag=not flag.kind, help=flag.help)(gathered)
    return gathered


def selection(command: Command) -> Command:
    """Adds the options that say what runs, and with what beside it, and passes them on as `selection`."""

    @wraps(command)
    def gathered(package: str, additions: Sequence[str], case_folders: Sequence[Path], **others: Any) -> None:
        package, catalog = package_name(package), open_catalog(case_folders)
        found = _subjects_of(package, catalog, *map(others.pop, ("case_ids", "script", "symptom")))
        command(selection=Selection(package, found, checked_additions(additions, package)), **others)

    return additions(case(cases(_script(_symptom(gathered)))))


def _subjects_of(
    package: str, catalog: Catalog, case_ids: Sequence[str], script: Path | None, symptom: str | None
) -> Sequence[Subject]:
    if script is None and symptom is None:
        return catalog.select(case_ids, package)
    if script is None or not symptom:
        raise UserError(
            "--script and --symptom go together: the script, and a regex for what its failure says"
        )
    if case_ids:
        raise UserError("give either --case or --script")
    return [Script.read(script, symptom, package)]


def open_catalog(folders: Sequence[Path]) -> Catalog:
    catalog = load_catalog(folders)
    for error in catalog.refused:
        note(f"refused: {error}")
    return catalog


def open_recorded(folder: Path | None) -> list[Result]:
    if folder and not folder.is_dir():
        raise UserError(f"the folder of recorded results {folder} does not exist")
    return load_recorded(folder)
