import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cli import options
from distrepro.cli.status import ExitStatus, note
from distrepro.errors import UserError
from distrepro.files import refuse_overwriting
from distrepro.ranks.capacity import reserve_open_files
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_RANKS, DEFAULT_TIMEOUT, MAX_RANKS, checked_seconds
from distrepro.results import storage

_WITHOUT_SANDBOX = (
    "Without it, the script runs several times with your files and your network, and may overwrite "
    "checkpoints."
)


@click.command("vet", context_settings={"allow_interspersed_args": False})
@click.option(
    "--nproc",
    type=click.IntRange(2, MAX_RANKS),
    default=DEFAULT_RANKS,
    metavar="N",
    help="Number of ranks.  [default: 2]",
)
@options.python
@click.option(
    "--config", type=options.FILE, help="The file that `accelerate launch --config_file` would read."
)
@click.option(
    "--ignore", multiple=True, metavar="KIND", help="Accept this kind of mistake, or this case's bug."
)
@click.option(
    "--network", is_flag=True, help="Let the script download. Trackers and pushes to the Hub stay off."
)
@click.option(
    "--memory", type=float, metavar="GB", help="End a run that takes more.  [default: 80% of what is free]"
)
@click.option(
    "--timeout",
    type=float,
    default=DEFAULT_TIMEOUT,
    metavar="S",
    help="End a run that takes longer.  [default: 120]",
)
@click.option("--no-sandbox", is_flag=True, help=f"For a machine that allows no sandbox. {_WITHOUT_SANDBOX}")
@options.cases
@options.json_path
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.argument("target", metavar="SCRIPT")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(
    nproc: int,
    python: str | None,
    config: Path | None,
    ignore: Sequence[str],
    network: bool,
    memory: float | None,
    timeout: float,
    no_sandbox: bool,
    case_folders: Sequence[Path],
    json_path: Path | None,
    is_module: bool,
    target: str,
    arguments: Sequence[str],
) -> None:
    """Run your training script, unedited, for a few steps on CPU ranks, and name its mistakes.

    Our options come before SCRIPT, and its own after it. It cannot change your files or reach the network.
    """
    # Imported here, so that the other commands start without them.
    from distrepro.audit.for_vet import known_bugs
    from distrepro.audit.ignoring import ignored_for
    from distrepro.configurations.reading import read_configuration
    from distrepro.reports.vetting import print_verdict
    from distrepro.vetting.investigation import vet
    from distrepro.vetting.memory import default_limit
    from distrepro.vetting.runner import Settings
    from distrepro.vetting.sandbox.confinement import NoSandbox
    from distrepro.vetting.script import Script

    if config and read_configuration(config).owner != "accelerate":
        raise UserError(
            f"{config} is a DeepSpeed file, which the script itself takes. --config is for accelerate's."
        )
    if memory is not None and not 0 < memory < 2**30:
        raise UserError(f"--memory must be a positive number of gigabytes, not {memory:g}")
    script = Script(target, is_module, arguments, os.path.abspath(config) if config else None)
    refuse_overwriting(json_path, [Path(target), *filter(None, [config])])
    catalog = options.open_catalog(case_folders)
    ignored = ignored_for(Path(target), ignore, catalog.cases)
    interpreter = Interpreter.checked(python) if python else Interpreter(sys.executable)
    limit = int(memory * 2**30) if memory else default_limit()
    if sys.platform != "linux":
        limit = None
        note("the run's memory is not limited, since that needs Linux")
    settings = Settings(interpreter, nproc, checked_seconds(timeout, "--timeout"), limit, network)
    reserve_open_files(nproc)
    bugs = known_bugs(catalog)
    try:
        verdict = vet(script, settings, bugs, not no_sandbox, note)
    except NoSandbox as reason:
        problem = f"this machine allows no sandbox ({reason}). {_WITHOUT_SANDBOX}"
        if not sys.stdin.isatty():
            raise UserError(
                f"{problem} Pass --no-sandbox to run it anyway; docs/vet.md says how to allow one."
            ) from None
        if not click.confirm(f"{problem[0].upper()}{problem[1:]} Run it anyway?", err=True):
            sys.exit(ExitStatus.UNDECIDED)
        verdict = vet(script, settings, bugs, False, note)
    print_verdict(verdict, ignored)
    if json_path:
        storage.save(json_path, [], **verdict.to_json())
    if any(each.level == "mistake" and not each.is_among(ignored) for each in verdict.findings):
        sys.exit(ExitStatus.FINDING)
    sys.exit(ExitStatus.UNDECIDED if verdict.failure else ExitStatus.CLEAR)
