import functools
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import distrepro_hunts
from distrepro.audit.configurations.planning import plan_for
from distrepro.audit.configurations.plans import Plan
from distrepro.audit.configurations.reading import read_configuration
from distrepro.cli import options
from distrepro.cli.status import ExitStatus, note
from distrepro.environments import subprocesses
from distrepro.environments.builder import Environments
from distrepro.environments.requirements import checked_additions
from distrepro.errors import UserError, suggestion
from distrepro.files import check_writable, refuse_overwriting
from distrepro.hunting.case_start import write_case_start
from distrepro.hunting.example import Hunt
from distrepro.hunting.report import HuntReport
from distrepro.hunting.search import Budget
from distrepro.matrix.hunts import Hold, Hunter, HuntSettings, new_seed
from distrepro.matrix.releases import targets_of
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import checked_seconds
from distrepro.reports import hunts as hunt_reports
from distrepro.reports.configuration import print_answer
from distrepro.results import storage
from distrepro.text import count

DEFAULT_SECONDS = 60.0
ANSWER_SECONDS = 112.0  # for all the hunts of a configuration, so that the command ends within two minutes
MAX_EXAMPLE_LENGTH = 10_000


@click.command("hunt")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@options.python
@click.option(
    "--versions", multiple=True, metavar="SPECIFIER", help="Hunt on these releases, such as ==0.20.3."
)
@options.git
@options.additions
@click.option("--config", "config_path", type=options.FILE, help="Try this DeepSpeed or accelerate file.")
@click.option(
    "--seconds",
    type=float,
    metavar="S",
    help=f"For each hunt.  [default: {DEFAULT_SECONDS:g}, or less so that --config answers in two minutes]",
)
@click.option(
    "--examples", type=click.IntRange(1), metavar="N", help="Run this many, however long they take."
)
@click.option("--seed", type=click.IntRange(0, 2**64), metavar="N", help="[default: a new one]")
@click.option("--example", metavar="JSON", help="Run only the example with these options.")
@click.option(
    "--guard-fixes", is_flag=True, help="Look for examples that pass only without the cases' fixes."
)
@options.cases
@options.jobs
@options.json_path
@click.option(
    "--write-cases",
    "case_folder",
    type=options.FOLDER,
    help="Start a case here for each unexplained candidate.",
)
def command(
    names: Sequence[str],
    python: str | None,
    versions: Sequence[str],
    location: str | None,
    additions: Sequence[str],
    config_path: Path | None,
    seconds: float | None,
    examples: int | None,
    seed: int | None,
    example: str | None,
    guard_fixes: bool,
    case_folders: Sequence[Path],
    width: int | None,
    json_path: Path | None,
    case_folder: Path | None,
) -> None:
    """Search for bugs that nobody has reported.

    A NAME is deepspeed, accelerate, dtensor, fsdp or trainer. With none, all that are installed run,
    or those that the file of --config selects.
    """
    _at_most_one({"--python": python, "--versions": versions or None, "--git": location})
    _at_most_one({"--seconds": seconds, "--examples": examples, "--example": example})
    _at_most_one({"--guard-fixes": guard_fixes or None, "--write-cases": case_folder})
    _at_most_one({"--config": config_path, "--example": example})
    _at_most_one({"--config": config_path, "--guard-fixes": guard_fixes or None})
    configuration = read_configuration(config_path) if config_path else None
    plan = plan_for(configuration) if configuration else None
    hunts, builds = _chosen(names, plan), bool(versions) or location is not None
    if builds and len({hunt.package for hunt in hunts}) > 1:
        choices = " or ".join(f"`hunt {hunt.name}`" for hunt in hunts[:2])
        raise UserError(f"--versions and --git are of one package, so name the hunt, such as {choices}")
    if additions and not builds:
        raise UserError("--with needs --versions or --git: it installs nothing into an existing environment")
    if example is not None and len(hunts) > 1:
        raise UserError("--example is of one hunt, so name it")
    check_writable(json_path, case_folder)
    if configuration:
        refuse_overwriting(json_path, [configuration.path, *filter(None, [configuration.nested])])
    catalog = options.open_catalog(case_folders)
    settings = HuntSettings(
        seed=new_seed() if seed is None else seed,
        budget=_budget(seconds, examples, ANSWER_SECONDS / len(hunts) if plan and hunts else math.inf),
        cases=list(catalog.cases.values()),
        width=width,
        guards_fixes=guard_fixes,
        example=None if example is None else _parsed(example),
    )

    def save() -> None:
        if json_path:
            storage.save(json_path, [], candidates=hunter.candidates_as_json())

    def hold_for(hunt: Hunt) -> Hold | None:
        return functools.partial(plan.hold, hunt.name) if plan else None

    def conclude() -> None:
        _conclude(hunter.reports, settings, case_folder)
        if configuration and plan:
            print_answer(configuration, plan, hunter.reports)
        save()

    hunter = Hunter(settings, note, save)
    try:
        if builds and hunts:
            environments, chosen = Environments(note=note), checked_additions(additions, hunts[0].package)
            for target in targets_of(environments, hunts[0].package, versions, location):
                for hunt in hunts:
                    hunter.on_target(hunt, target, environments, chosen, hold_for(hunt))
        else:
            interpreter = Interpreter.checked(python) if python else Interpreter(sys.executable)
            for hunt in hunts:
                hunter.in_existing(hunt, interpreter, ["--python", python] if python else [], hold_for(hunt))
    except KeyboardInterrupt:
        subprocesses.end_running()
        conclude()
        raise
    conclude()
    if plan and plan.untried and not hunter.candidates_as_json():
        sys.exit(ExitStatus.UNDECIDED)
    required = names or (plan.hunts[:1] if plan else [])
    sys.exit(_status(hunter.reports, required, refused=bool(catalog.refused)))


def _at_most_one(given: dict[str, object]) -> None:
    if len(used := [name for name, value in given.items() if value is not None]) > 1:
        raise UserError(f"give either {used[0]} or {used[1]}")


def _chosen(names: Sequence[str], plan: Plan | None) -> list[Hunt]:
    known = {hunt.name: hunt for hunt in distrepro_hunts.HUNTS}
    if unknown := [name for name in names if name not in known]:
        hint = suggestion(unknown[0], known)
        raise UserError(f"unknown hunt {unknown[0][:100]!r}.{hint} The hunts are {', '.join(known)}.")
    offered = plan.hunts if plan else list(known)
    if idle := [name for name in names if name not in offered]:
        selected = " and ".join(offered) or "no hunt"
        raise UserError(f"the file of --config has nothing for the {idle[0]} hunt; it selects {selected}")
    return [known[name] for name in dict.fromkeys(names or offered)]


def _budget(seconds: float | None, examples: int | None, usual_limit: float) -> Budget:
    if examples:
        return Budget(examples=examples)
    if seconds is None:
        return Budget(DEFAULT_SECONDS, in_all=usual_limit)
    return Budget(checked_seconds(seconds, "--seconds"))


def _parsed(example: str) -> dict[str, Any]:
    if len(example) > MAX_EXAMPLE_LENGTH:
        raise UserError(f"--example is longer than the limit of {MAX_EXAMPLE_LENGTH:,} characters")
    try:
        parsed = json.loads(example)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--example is not JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise UserError("""--example takes a JSON object, such as '{"stage": 2}'""")
    return parsed


def _conclude(reports: Sequence[HuntReport], settings: HuntSettings, case_folder: Path | None) -> None:
    if settings.example is None:
        hunt_reports.print_reports(reports)
    else:
        for report in reports:
            hunt_reports.print_example(report)
    for report in reports:
        for candidate in report.candidates:
            if case_folder and not candidate.known:
                path = write_case_start(report, candidate, case_folder)
                note(f"wrote {path}" if path else f"a case in {case_folder} has this candidate already")


def _status(reports: Sequence[HuntReport], required: Sequence[str], *, refused: bool) -> ExitStatus:
    """A hunt whose package is missing counts only if it is `required`."""
    if any(report.candidates for report in reports):
        return ExitStatus.FINDING
    asked = [report for report in reports if report.hunt.name in required or report.is_installed]
    if not asked:
        note("error: no hunt could run. If their packages are in another environment, name it with --python.")
    if undecided := [report.title for report in asked if not report.decided]:
        note(f"error: nothing could be decided for {', '.join(undecided)}")
    if doubtful := sum(report.doubtful_examples for report in reports):
        note(f"error: try again what is shown above: {count(doubtful, 'example')} failed once or did not end")
    is_clear = asked and not (undecided or doubtful or refused)
    return ExitStatus.CLEAR if is_clear else ExitStatus.UNDECIDED
