"""The processes that a harness starts together, as one world of ranks."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import unittest
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import pytest

from distrepro._pytest.adoption import rank_program
from distrepro._pytest.adoption.background import BackgroundSupervision
from distrepro._pytest.adoption.child_process import ChildProcess
from distrepro._pytest.options import KEY
from distrepro.ranks.limits import MAX_RANKS
from distrepro.ranks.rendezvous import LOOPBACK
from distrepro.ranks.supervisor.diagnosis import Cause, full_text
from distrepro.ranks.supervisor.rank_handle import LocalHandle
from distrepro.ranks.supervisor.supervision import Rules, Watcher
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_handle import Program
from distrepro.ranks.supervisor.zygote_pool import ZygotePool
from distrepro.ranks.worker.channel import Message
from distrepro.world_config import RankConfig

EXPLANATION = "_distrepro_explanation"  # on a harness's exception: the report to show in its place
_HIDDEN_FOLDERS = ("multiprocessing",)


class CannotAdopt(Exception):
    """The message says why, of "it": the test."""


@dataclass(frozen=True)
class LaunchSpec:
    """What an adapter knows of its harness."""

    size: int
    imports: Sequence[str]  # what every rank of this harness needs
    timeout: float = 600.0
    error_code: int | None = None  # a rank exits with it while it handles the test's exception
    skip_codes: Collection[int] = ()
    prepare: rank_program.Prepare | None = None
    outlives_test: bool = False


@dataclass
class AdoptionLog(Watcher):
    """What the launches of a run have to tell."""

    notes: list[str] = field(default_factory=list)
    mismatches: dict[Cause, None] = field(default_factory=dict)
    parts_of_torch: dict[str, None] = field(default_factory=dict)

    def see(self, world: World, rank: int, message: Message) -> None:
        if isinstance(message, rank_program.Imported):
            self.parts_of_torch = self.parts_of_torch | dict.fromkeys(message.modules)


class Launch:
    """No process runs before `run`, so until then the harness can still start afresh in its own way."""

    supervision: BackgroundSupervision

    def __init__(
        self, item: pytest.Item, spec: LaunchSpec, pool: ZygotePool, log: AdoptionLog, number: int
    ) -> None:
        self.spec, self.pool, self._log = spec, pool, log
        options = item.config.stash[KEY].ranks
        self._world = options.world_config(None, "gloo", world_size=spec.size, launch=number)
        self._rules = Rules(
            options.timeout or spec.timeout, "explain", must_exit=True, hidden_folders=_HIDDEN_FOLDERS
        )
        base = Program(
            sys.executable,
            rank_program.__name__,
            paths=tuple(map(os.path.abspath, sys.path)),
            folder=str(item.config.invocation_params.dir),
            imports=spec.imports,
            like_torchrun=False,
        )
        self._program = replace(base, name=str(item.path), base=base)
        self.children: list[ChildProcess] = []
        self._tasks: list[rank_program.RunProcess] = []
        self._held = contextlib.ExitStack()
        self.parent_sentinel, alive = os.pipe()
        for fd in (self.parent_sentinel, alive):
            self._held.callback(os.close, fd)
        self._has_failed = False

    @staticmethod
    def of(processes: Sequence[Any]) -> Launch | None:
        held = getattr(processes[0], "_popen", None) if processes else None
        return held.launch if isinstance(held, ChildProcess) else None

    def adopt(self, process: Any) -> ChildProcess:
        spec, rank = self.spec, len(self.children)
        if spec.size > MAX_RANKS:
            raise CannotAdopt(f"it needs more than {MAX_RANKS} ranks")
        if rank >= spec.size:
            raise CannotAdopt("it starts other processes among its ranks")
        self.children.append(child := ChildProcess(self, rank))
        modules = child.pack(process, spec.prepare)
        if "__main__" in modules:
            raise CannotAdopt("its ranks run code from __main__")
        common = [*spec.imports, *self._log.parts_of_torch]
        source = self.pool.sources_alike(self._program, common, modules, spec.size, self._world.launch)[rank]
        config = RankConfig(
            **vars(self._world), rank=rank, local_rank=rank, host=LOOPBACK, port=0, variables={}
        )
        child.handle = LocalHandle(source, config)
        self._held.callback(child.handle.close)
        child.pid = child.handle.wait_for_pid()
        changes = {} if source.spawned else source.zygote.changes_for(self._program.full_environment())
        self._tasks.append(
            rank_program.RunProcess(
                len(child.fds), changes, not source.spawned, spec.error_code, list(spec.skip_codes)
            )
        )
        return child

    def abandon(self) -> None:
        self._held.close()
        for child in self.children:
            child.exited(-signal.SIGKILL)

    def run(self) -> None:
        for child, task in zip(self.children, self._tasks, strict=True):
            child.send(task)
        handles = [child.handle for child in self.children]
        world = World(self._world, handles, self._held, self._log.notes.append)
        self.supervision = BackgroundSupervision(
            world,
            self._rules,
            self._log,
            self.spec.skip_codes,
            lambda rank, code: self.children[rank].exited(code),
        )

    @property
    def exit_codes(self) -> list[int | None]:
        return [child.returncode for child in self.children]

    def culprits(self) -> list[int]:
        return self.supervision.transcript.culprits()

    def wait(self, until: Callable[[], object] = bool, seconds: float | None = None) -> None:
        """At most until every rank has exited. A hang fails the test."""
        try:
            in_time = self.supervision.wait(until, seconds)
        except pytest.fail.Exception:  # pytest-timeout's alarm
            self.supervision.give_up()
            in_time = False
        except KeyboardInterrupt:
            self.supervision.close()
            raise
        if not in_time:
            self._fail(self._observed())

    @contextlib.contextmanager
    def judged(self, tolerates_faults: bool = False) -> Iterator[None]:
        """Around the harness's own verdict: explains its failure, and fails what it would let through."""
        try:
            yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            if EXPLANATION not in vars(error):
                is_skip = isinstance(error, pytest.skip.Exception | unittest.SkipTest)
                causes = self.check(tolerates_faults or not is_skip)
                if causes and not is_skip:
                    vars(error)[EXPLANATION] = _text(causes, error)
            raise
        self.check(tolerates_faults)

    def check(self, tolerates_faults: bool) -> list[Cause]:
        causes = self._observed()
        is_fatal = any(cause.kind in ("race", "lost") for cause in causes)
        if not self._has_failed and (is_fatal or (self.culprits() and not tolerates_faults)):
            self._fail(causes)
        return causes

    def next_test(self) -> None:
        self._has_failed = False
        self.supervision.next_task()

    def _observed(self) -> list[Cause]:
        causes = self.supervision.observations()
        self._log.notes += self.supervision.transcript.calls.gaps
        self._log.mismatches |= dict.fromkeys(cause for cause in causes if cause.kind == "mismatch")
        return causes

    def _fail(self, causes: list[Cause]) -> NoReturn:
        self._has_failed = True
        failure = pytest.fail.Exception(full_text(causes), pytrace=False)
        vars(failure)[EXPLANATION] = full_text(causes)
        raise failure from None


def _text(causes: list[Cause], error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{full_text(causes)}\n\nThe test's harness raised {type(error).__name__}: {first_line}"
