"""The options of the commands that run on releases and commits."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import click

from distrepro.cases.catalog import Catalog
from distrepro.cases.runner import RunOptions
from distrepro.cases.script import compile_symptom, script_digest
from distrepro.cli import common
from distrepro.errors import UserError
from distrepro.matrix.jobs import Script, Subject
from distrepro.matrix.scheduler import MAX_JOBS, Trials
from distrepro.ranks.limits import checked_seconds

Command = Callable[..., None]

_with_option = click.option(
    "--with",
    "additions",
    multiple=True,
    metavar="REQUIREMENT",
    help="Install or pin this too, torch included.",
)
rerun_option = click.option("--rerun", is_flag=True, help="Ignore saved results.")
shard_option = click.option("--shard", default="1/1", metavar="I/N", help="Run only the Ith of N parts.")
recorded_option = click.option(
    "--recorded",
    "recorded_folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder of your own recorded results, instead of the bundled ones.",
)
_script_option = click.option(
    "--script", type=click.Path(path_type=Path), help="A bug report's torchrun script, instead of cases."
)
_symptom_option = click.option(
    "--symptom", metavar="REGEX", help="What the script's failure says of the bug."
)
_timeout_option = click.option(
    "--timeout", type=float, metavar="S", help="Seconds after which a step or the script counts as hung."
)
_jobs_option = click.option(
    "--jobs",
    "width",
    type=click.IntRange(1, MAX_JOBS),
    help="How many run side by side.  [default: by cores]",
)


@dataclass(frozen=True)
class Running:
    options: RunOptions
    width: int | None

    def trials(self, *, rerun: bool, with_fix: bool = True) -> Trials:
        return Trials(self.options, common.note, width=self.width, rerun=rerun, with_fix=with_fix)


def running_options(command: Command) -> Command:
    """Adds the options that say how ranks run, and passes them on as `running`."""

    @wraps(command)
    def gathered(
        nproc: int, backend: Any, timeout: float | None, repeat: int | None, width: int | None, **others: Any
    ) -> None:
        seconds = None if timeout is None else checked_seconds(timeout, "--timeout")
        options = RunOptions(world_size=nproc, backend=backend, timeout=seconds, repeat=repeat)
        command(running=Running(options, width), **others)

    decorated: Command = gathered
    for option in (
        _jobs_option,
        common.repeat_option,
        _timeout_option,
        common.backend_option,
        common.nproc_option,
    ):
        decorated = option(decorated)
    return decorated


def subject_options(command: Command) -> Command:
    """Adds the options that say what runs, and with what beside it."""
    for option in (_symptom_option, _script_option, common.cases_option, common.case_option, _with_option):
        command = option(command)
    return command


def subjects_of(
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
    compile_symptom(symptom)
    return [Script(script.absolute(), symptom, script_digest(script, symptom))]


def check_writable(*paths: Path | None) -> None:
    """Says so now, not after an hour's run."""
    for path in filter(None, paths):
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
            raise UserError(f"cannot write {path}: {nearest} is not writable, or is no folder")
