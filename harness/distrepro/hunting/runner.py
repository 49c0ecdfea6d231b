"""Runs one hunt's examples on one installation, each on fresh ranks."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from packaging.requirements import Requirement

from distrepro.cases.dependencies import unmet, worth_naming
from distrepro.cases.inspection import Built, Examine
from distrepro.cases.model import CaseFile
from distrepro.cases.runner import program_for
from distrepro.cases.steps import RanOtherCode, run_step
from distrepro.errors import UserError
from distrepro.frameworks import WorldConfig
from distrepro.hunting.example import CHECK_RACES, RANKS, Hunt, Option, Options
from distrepro.hunting.outcomes import Outcome, outcome_of
from distrepro.hunting.rank_program import Description, RunExample
from distrepro.ranks.cluster.local import start_world
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.ranks.supervisor.supervision import Rules
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import ZygotePool
from distrepro.text import one_line

BACKEND = "gloo"


class CannotRun(UserError):
    """The hunt's ranks do not start here, which says nothing of any example."""


class NotInstalled(CannotRun):
    pass


class Stopped(Exception):
    """The runner was cancelled before the example had ended."""


class ExampleRunner:
    """A context manager. Once it is entered, any number of threads may call `run`."""

    def __init__(
        self, hunt: Hunt, interpreter: Interpreter, built: Built | None, note: Callable[[str], None]
    ) -> None:
        self._hunt, self._built, self._note = hunt, built, functools.cache(note)
        self._program = replace(program_for(interpreter, hunt.package, BACKEND), module=RunExample.__module__)
        self._pool = ZygotePool("auto", self._note)
        self._pool_lock = threading.Lock()

    def __enter__(self) -> ExampleRunner:
        try:
            self._import_hunt()
        except BaseException as error:
            self._pool.close()
            if isinstance(error, ZygoteLost):
                raise CannotRun(str(error)) from error
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()

    def cancel(self) -> None:
        self._pool.cancel()

    def _import_hunt(self) -> None:
        hunt = self._hunt
        needed = [*filter(None, [hunt.framework]), *hunt.requires]
        names = worth_naming(hunt.package, needed, self._built)
        question = Examine(hunt.package, names, imports=[hunt.module], built=self._built)
        replies: list[Description] = [answer.reply for answer in self._pool.ask(self._program, question)]
        reply = next((each for each in replies if each.installation.state != "ready"), replies[0])
        self.installation = facts = reply.installation
        missing = unmet([Requirement(name) for name in needed if name != hunt.package], facts)
        if missing := [hunt.package] * (facts.state == "not-installed") + missing:
            raise NotInstalled(f"it needs {' and '.join(missing)}")
        if facts.state != "ready":
            raise CannotRun(facts.error)
        self.space = {name: Option(*values, **rest) for name, (values, rest) in reply.options.items()}
        preload = [hunt.module, *reply.preload]
        self._starter = self._pool.starter(self._program, preload)
        # Where an import has read the port, every world must meet on that one.
        self.runs_side_by_side = self._starter.port is None
        if not self.runs_side_by_side:
            reader = self._pool.reader_of_port(self._program)
            self._note(
                f"examples run one at a time, which is slower, since {reader} reads MASTER_PORT at import"
            )

    def run(self, options: Options, seconds: float, fixes: Sequence[CaseFile] = ()) -> Outcome:
        """`seconds` is the time after which the example counts as hung."""
        hunt = self._hunt
        values = {name: option.values[0] for name, option in self.space.items()} | dict(options)
        size, races = int(str(values.get(RANKS, DEFAULT_RANKS))), bool(values.get(CHECK_RACES))
        config = WorldConfig(size, hunt.framework, BACKEND, check_races=races)
        paths = {case.id: str(case.path) if case.fix == "own" else "" for case in fixes}
        task = RunExample(hunt.package, hunt.module, options, paths, self.installation.places)
        # A failed rank is ended at once, so its peers need not wait for it until the time is up.
        rules = Rules(seconds, release_peers=True)
        try:
            run = run_step(self._start_world, config, task, rules)
        except (RanOtherCode, UserError, ZygoteLost, OSError) as error:
            raise Stopped if self._pool.cancelled else CannotRun(str(error)) from error
        if self._pool.cancelled:
            raise Stopped
        if run.causes and run.causes[0].phase == "start":
            if not fixes:
                raise CannotRun(f"its ranks do not start: {run.reason}")
            self._note(f"a fix cannot be applied, so a known bug may go unmarked: {one_line(run.reason)}")
        return outcome_of(options, run)

    def _start_world(self, config: WorldConfig) -> World:
        with self._pool_lock:
            return start_world(self._starter, config, self._note)
