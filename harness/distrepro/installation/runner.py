"""Examines a Python, and runs tasks on its ranks, each in a new world."""

from __future__ import annotations

import functools
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from distrepro import frameworks
from distrepro.installation.fair_clock import FairClock
from distrepro.installation.inputs import Inputs
from distrepro.installation.inspection import Built, Examine, Facts, Question
from distrepro.installation.installed import module_names
from distrepro.installation.origins import OtherCode
from distrepro.installation.rank_program import PackageTask
from distrepro.ranks.cluster.local import start_world
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.supervisor.diagnosis import Cause, full_text
from distrepro.ranks.supervisor.rank_handle import LocalHandle
from distrepro.ranks.supervisor.supervision import Outcome, Rules, Watcher, run_with_restarts, supervise
from distrepro.ranks.supervisor.transcript import Transcript
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_handle import Program
from distrepro.ranks.supervisor.zygote_pool import RankStarter, ZygotePool
from distrepro.ranks.worker.messages import Note
from distrepro.world_config import WorldConfig

# What a task's ranks have imported when it starts. Those that have imported nothing are fresh interpreters.
Imported = Literal["everything", "the package", "nothing"]

_OUR_PACKAGES = ("distrepro_fixes", "distrepro_hunts", "distrepro_repros")


class RanOtherCode(Exception):
    """Whatever the task did, it says nothing of the version that was asked for."""


@dataclass(frozen=True)
class TaskRun:
    causes: Sequence[Cause] = ()
    not_offered: str | None = None  # why the ranks skipped it
    seconds: float = 0.0
    notes: Sequence[Note] = ()  # from all the worlds that it ran in
    transcript: Transcript | None = None  # of the last of them

    @property
    def passed(self) -> bool:
        return not self.causes and self.not_offered is None

    @property
    def headline(self) -> str:
        return self.causes[0].headline if self.causes else f"it raised NotOffered: {self.not_offered}"

    @property
    def reason(self) -> str:
        """More than the headline, where that is only the first line of a longer message."""
        if self.causes and self.causes[0].kind == "failed":
            return self.causes[0].facts.rpartition("\nin ")[0] or self.headline
        return self.causes[0].facts if self.causes and self.causes[0].kind == "died" else self.headline

    @property
    def evidence(self) -> str:
        return full_text(list(self.causes)) if self.causes else ""


class Runner:
    """A context manager for one thread; only `cancel` may be called from another.

    `tasks` names the module that defines the subclass's tasks, and has `run_zygote` and `run_rank`.
    """

    def __init__(self, tasks: str, start: str, note: Callable[[str], None], first_size: int = 2) -> None:
        self.note = functools.cache(note)  # each thing is said once
        self.pool = ZygotePool(start, self.note, first_size)
        self.pool_lock = threading.Lock()
        self.cancel, self.close = self.pool.cancel, self.pool.close
        self._tasks = tasks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def examine(
        self,
        interpreter: Interpreter,
        question: Examine,
        framework: str | None,
        backend: str,
        slow_imports: Sequence[str] = (),
    ) -> Installation:
        """Releases on one Python share their import of torch, and a release's tasks that of the package.

        The question's own imports stay in a zygote of their own, where they cannot affect a later question.
        `slow_imports` are preloaded beside those in the package's record.
        """
        preload = [*frameworks.package(question.package).preload, *slow_imports]
        torch = None
        if framework == "torch":
            parts = [name for name in preload if name.startswith("torch.")]
            torch = replace(
                self._program(Interpreter(interpreter.python), "torch", backend, question.built),
                imports=["torch", *parts],
            )
        package = self._program(interpreter, question.package, backend, question.built)
        own = module_names(question.package)
        beneath = [name for name in preload if name.partition(".")[0] not in own]  # the libraries it uses
        package = replace(package, base=torch, imports=[own[0], *beneath])
        facts = self._facts(package, replace(question, component=(), imports=()))
        # After the package, so that a failure in these cannot change how that imports.
        imports = [*filter(None, [framework]), *preload, "distrepro.invariants"]
        program = replace(package, base=package, name="preloaded", imports=imports)
        if facts.state == "ready" and (question.component or question.imports):
            program = replace(program, base=program, name=repr((question.component, question.imports)))
            facts = self._facts(program, question)
        return Installation(facts, imports, self, program, package)

    def _program(self, interpreter: Interpreter, package: str, backend: str, built: Built | None) -> Program:
        variables = frameworks.package(package).variables_for(backend)
        variables["PYTHONOPTIMIZE"] = ""  # it would remove the assertions that a verdict rests on
        if built:  # our environments come without bytecode, and torch takes several times as long without it
            variables["PYTHONDONTWRITEBYTECODE"] = ""
        program = Program(interpreter.python, self._tasks, interpreter.paths, variables)
        return replace(program, packages=_OUR_PACKAGES, name=package)

    def _facts(self, program: Program, question: Examine) -> Facts:
        found: list[Facts] = [answer.reply for answer in self.pool.ask(program, question)]
        if failed := next((facts for facts in found if facts.state in ("import", "other-code")), None):
            self.pool.forget(program)  # a second try in the same process can wrongly succeed
        return failed or found[0]


@dataclass(frozen=True)
class Installation:
    """A Python that has been examined. Any number of threads may `run` tasks on it."""

    facts: Facts
    preload: Sequence[str]  # what its ranks import beside the package and the question's imports
    _runner: Runner
    _program: Program
    _package_only: Program

    def ask(self, question: Question) -> Any:
        return self._runner.pool.ask(self._program, question)[0].reply

    def reader_of_port(self) -> str | None:
        """The module that read MASTER_PORT at import, if one did. Every world must then meet on that port."""
        return self._runner.pool.reader_of_port(self._program) if self._starter("everything").port else None

    def run(
        self,
        task: PackageTask,
        config: WorldConfig,
        rules: Rules,
        imported: Imported = "everything",
        inputs: Inputs | None = None,
        watcher: Watcher | None = None,
    ) -> TaskRun:
        """The files that the ranks read are added to `inputs`."""
        known = inputs.known_otherwise if inputs else None
        task = replace(task, package=self._package_only.name, places=self.facts.places, known_inputs=known)
        notes: list[Note] = []

        def attempt(restarts: int, world_size: int) -> Outcome:
            with self._runner.pool_lock:
                own = replace(config, world_size=world_size, launch=restarts)
                world = start_world(starter, own, self._runner.note)
            try:
                world.send(replace(task, folder=folder, restarts=restarts))
                outcome = supervise(world, rules, watcher, FairClock(lambda: _pids_of(world)))
            finally:
                world.close()
            notes.extend(note for rank in outcome.transcript.ranks for note in rank.notes)
            if stray := next((note for note in notes if isinstance(note, OtherCode)), None):
                raise RanOtherCode(stray.reason)
            return outcome

        with self._runner.pool_lock:
            starter = self._starter(imported)  # it may import, which is not the task's time
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="distrepro-", ignore_cleanup_errors=True) as folder:
            outcome = run_with_restarts(attempt, config.world_size)
        if inputs:
            inputs.add(notes)
        withdrawal = outcome.transcript.ranks[0].withdrawal
        not_offered = withdrawal.reason if withdrawal and not outcome.causes else None
        return TaskRun(outcome.causes, not_offered, time.monotonic() - began, notes, outcome.transcript)

    def _starter(self, imported: Imported) -> RankStarter:
        if imported == "nothing":
            return self._runner.pool.spawner(self._program)
        if imported == "the package":
            return self._runner.pool.starter(self._package_only, self._package_only.imports)
        return self._runner.pool.starter(self._program, self.preload)


def _pids_of(world: World) -> list[int]:
    return [handle.pid for handle in world.handles if isinstance(handle, LocalHandle) and handle.pid]
