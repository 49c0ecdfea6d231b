"""`distrepro hunt` has three jobs: to search, to run one example again, and to try a configuration."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from distrepro.cli import options
from distrepro.cli.hunt.run import DEFAULT_SECONDS, Run, at_most_one, chosen_hunts
from distrepro.cli.status import ExitStatus
from distrepro.configurations.reading import read_configuration
from distrepro.errors import UserError
from distrepro.files import refuse_overwriting
from distrepro.hunting.configurations.planning import plan_for
from distrepro.reports.configuration import print_answer
from distrepro.reports.hunts import print_example, print_reports

ANSWER_SECONDS = 112.0  # for all the hunts of a configuration, so that the command ends within two minutes
MAX_EXAMPLE_LENGTH = 10_000


@click.command("hunt")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--config", "config_path", type=options.FILE, help="Try this DeepSpeed or accelerate file.")
@click.option("--example", metavar="JSON", help="Run only the example with these options.")
@click.option("--guard-fixes", is_flag=True, help="Look for examples that fail only with the cases' fixes.")
@click.option("--ignore", multiple=True, metavar="ID", help="Accept this known bug.")
@options.python
@options.versions
@options.git
@options.additions
@click.option("--seconds", type=float, metavar="S", help=f"For each hunt.  [default: {DEFAULT_SECONDS:g}]")
@click.option("--examples", type=click.IntRange(1), metavar="N", help="Run this many, with no time limit.")
@click.option("--seed", type=click.IntRange(0, 2**64), metavar="N", help="[default: a new one]")
@options.jobs
@options.cases
@options.json_path
@options.output("--write-cases", "case_folder", type=options.FOLDER, help="Start each new bug's case here.")
def command(names: Sequence[str], config_path: Path | None, example: str | None, **shared: Any) -> None:
    """Search for bugs that nobody has reported.

    A NAME is that of a hunt, such as deepspeed or fsdp. With none, all that are installed run, or those that
    the file of --config selects.
    """
    run = Run(**shared)
    at_most_one({"--config": config_path, "--example": example})
    at_most_one({"--config": config_path, "--guard-fixes": run.guard_fixes or None})
    at_most_one({"--guard-fixes": run.guard_fixes or None, "--write-cases": run.case_folder})
    at_most_one({"--seconds": run.seconds, "--examples": run.examples, "--example": example})
    if config_path:
        sys.exit(_try_configuration(run, names, config_path))
    if example is not None:
        sys.exit(_run_example(run, names, example))
    sys.exit(_search(run, names))


def _search(run: Run, names: Sequence[str]) -> ExitStatus:
    run.hunt(chosen_hunts(names), print_reports)
    return run.status(required=names)


def _run_example(run: Run, names: Sequence[str], example: str) -> ExitStatus:
    if len(hunts := chosen_hunts(names)) > 1:
        raise UserError("--example is of one hunt, so name it")
    if len(example) > MAX_EXAMPLE_LENGTH:
        raise UserError(f"--example is longer than the limit of {MAX_EXAMPLE_LENGTH:,} characters")
    try:
        parsed = json.loads(example)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--example is not JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise UserError("""--example takes a JSON object, such as '{"stage": 2}'""")
    run.hunt(hunts, print_example, example=parsed)
    return run.status(required=names)


def _try_configuration(run: Run, names: Sequence[str], path: Path) -> ExitStatus:
    configuration = read_configuration(path)
    refuse_overwriting(run.json_path, [path, configuration.nested or path])
    plan = plan_for(configuration)
    hunts = chosen_hunts(names or plan.hunts) if names or plan.hunts else []
    if idle := [name for name in names if name not in plan.hunts]:
        selected = " and ".join(plan.hunts) or "no hunt"
        raise UserError(f"the file of --config has nothing for the {idle[0]} hunt; it selects {selected}")
    show = partial(print_answer, configuration, plan)
    run.hunt(hunts, show, hold=plan.hold, usual_limit=ANSWER_SECONDS / max(len(hunts), 1), anchor=path)
    if plan.untried and not any(report.faults for report in run.reports):
        return ExitStatus.UNDECIDED
    return run.status(required=names or plan.hunts[:1])
