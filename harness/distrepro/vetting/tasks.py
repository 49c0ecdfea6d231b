"""What a rank does for one run of a script. It runs in the Python under test."""

import contextlib
import importlib
import multiprocessing
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from functools import partial

import distrepro_fixes
from distrepro.installation.inspection import Question
from distrepro.installation.origins import OriginWatch
from distrepro.installation.rank_program import PackageTask, run_rank, run_zygote  # noqa: F401
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Started
from distrepro.ranks.worker.rank import RankProcess
from distrepro.vetting.notes import LauncherEnded
from distrepro.vetting.on_ranks import launch, own_ranks
from distrepro.vetting.on_ranks.state import RankState
from distrepro.vetting.plan import Plan
from distrepro.vetting.sandbox import linux

NEED_TORCH = ("distrepro.vetting.redirection", "distrepro.vetting.observers")


class RunScript(PackageTask):
    target: str  # a path, or a module's name
    is_module: bool
    arguments: Sequence[str]
    plan: Plan
    view: str | None
    starts_own_ranks: bool
    accelerate_file: str | None

    def run(self, process: RankProcess, origins: OriginWatch) -> None:
        state = RankState(process, self.plan, self.folder)
        with process.failing_to_start():
            if self.view:
                linux.enter(self.view)
            os.makedirs(self.folder, exist_ok=True)
            if self.starts_own_ranks and state.rank:
                process.tell(Started())
                own_ranks.offer_seat(state)
            self._prepare(state)
        process.tell(Started())
        with state.running_script():
            sys.argv = [self.target, *self.arguments]
            if self.is_module:
                runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(self.target, run_name="__main__")
            for child in multiprocessing.active_children():
                if not child.daemon and not state.steps:  # they may be the ranks
                    child.join()
        if self.starts_own_ranks and not state.steps:
            state.tell(LauncherEnded())
        state.end(is_whole=True)

    def _prepare(self, state: RankState) -> None:
        redirection, observers = map(importlib.import_module, NEED_TORCH)
        launch.as_if_launched(state, self.starts_own_ranks)
        seat = partial(own_ranks.take_seat, state, is_expected=self.starts_own_ranks)
        redirection.install(state, seat, self.accelerate_file)
        own_ranks.follow_children(state, lambda number: redirection.seed(1000 * number + state.rank))
        for case_id in self.plan.fixes:
            distrepro_fixes.apply(case_id)
        observers.install(state, redirection.seed)
        redirection.seed(state.rank)


class Preload(Question):
    """A name may be "module:attribute", since some packages import each part only when it is asked for."""

    names: Sequence[str]

    def answer(self) -> Message:
        for name in self.names:
            with contextlib.suppress(Exception):  # the script will say what is wrong
                pkgutil.resolve_name(name if ":" in name else f"{name}:")
        return Started()
