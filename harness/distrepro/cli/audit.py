import sys
from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli import options
from distrepro.cli.status import ExitStatus
from distrepro.files import refuse_overwriting
from distrepro.results import storage
from distrepro.results.merging import merge, merge_files
from distrepro.results.storage import load_recorded


@click.command("audit")
@click.argument("files", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--config",
    "config_paths",
    multiple=True,
    type=options.PATH,
    help="A DeepSpeed, accelerate or TrainingArguments file. Bugs that it cannot trigger do not count.",
)
@options.features
@click.option("--ignore", multiple=True, metavar="ID", help="Accept this case's bug.")
@click.option("-v", "--verbose", is_flag=True, help="List every bug, in full.")
@click.option(
    "--results",
    "results_paths",
    multiple=True,
    type=options.PATH,
    help="A results file of your own, beside the recorded ones.",
)
@options.cases
@options.json_path
def command(
    files: Sequence[Path],
    config_paths: Sequence[Path],
    features: Sequence[str],
    ignore: Sequence[str],
    verbose: bool,
    results_paths: Sequence[Path],
    case_folders: Sequence[Path],
    json_path: Path | None,
) -> None:
    """Look a project's pins up in the recorded results. Runs nothing, and needs no network.

    A PATH is a project's folder, or a file of pins: a requirements or lock file, pyproject.toml, setup.py,
    setup.cfg, environment.yml, or the output of pip freeze, pip list or conda list; - is standard input.
    """
    # Imported here, so that the other commands start without them.
    from distrepro.audit.findings import audit as look_up_files
    from distrepro.configurations.reading import read_configuration
    from distrepro.reports.audit import print_audit

    configurations = [read_configuration(path) for path in dict.fromkeys(config_paths)]
    nested = [each.nested for each in configurations if each.nested]
    refuse_overwriting(json_path, [*files, *results_paths, *config_paths, *nested])
    known = load_recorded()
    if results_paths:
        known = merge([*known, *merge_files(results_paths, lambda _: None)[0]])
    paths = [Path("/dev/stdin") if path == options.STANDARD_STREAM else path for path in files]
    cases = options.open_catalog(case_folders).cases
    outcome = look_up_files(paths, known, cases, configurations, ignore, features)
    refuse_overwriting(json_path, outcome.files_read)
    print_audit(outcome, verbose)
    if json_path:
        storage.save(json_path, [finding.to_result() for finding in outcome.findings])
    if outcome.needs_action:
        sys.exit(ExitStatus.FINDING)
    sys.exit(ExitStatus.UNDECIDED if outcome.is_undecided else ExitStatus.CLEAR)
