"""Runs one marked test on its ranks, and reports it as one test."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace

import pytest

from distrepro._pytest import dependencies
from distrepro._pytest.addresses import AddressBook
from distrepro._pytest.messages import Quit, TearDown, TestDone
from distrepro._pytest.supervisor_side import merged_reports
from distrepro._pytest.supervisor_side.console import Console
from distrepro._pytest.supervisor_side.planning import RankTest, RankTestPlanner, Skip
from distrepro._pytest.supervisor_side.program import RUNNER_FOLDERS, PytestProgram
from distrepro._pytest.supervisor_side.world_reuse import Worlds
from distrepro.errors import UserError
from distrepro.ranks.cluster.gpus import NoGpus
from distrepro.ranks.cluster.local import LocalCluster
from distrepro.ranks.supervisor.supervision import Outcome, Rules, run_with_restarts, supervise
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost

_FINAL_TEARDOWN_SECONDS = 30


class Launcher:
    def __init__(self, config: pytest.Config, addresses: AddressBook, say: Callable[[str], None]) -> None:
        self._config = config
        self._unsaid: list[str] = []  # an xdist worker has no terminal, so these go with its next report
        self.note = functools.cache(self._unsaid.append) if hasattr(config, "workerinput") else say
        self.program = PytestProgram(config, self.note)
        cluster = LocalCluster(self.program.starter, self.note)
        self.worlds = Worlds(cluster, self.program, self._tear_down)
        self._planner = RankTestPlanner(config, addresses, lambda: self.worlds.cluster)
        self._interrupted = False

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        try:
            self._run_and_report(item, nextitem)
        except KeyboardInterrupt:
            self._interrupted = True
            raise

    def _run_and_report(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        hooks = item.ihook
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        began, outcome = time.time(), None
        try:
            outcome = self._run_on_ranks(item, nextitem)
            reports = merged_reports.merge_reports(item, outcome, began)
            merged_reports.repeat_warnings(item, outcome)
        except (Skip, NoGpus) as reason:
            reports = merged_reports.skipped_reports(item, str(reason))
        except UserError as error:
            reports = merged_reports.failed_reports(item, "setup", str(error), began)
        except ZygoteLost as error:
            reports = merged_reports.failed_reports(item, "call", str(error), began)
        merged_reports.tear_down_local_fixtures(item, nextitem, reports)
        dependencies.record(item, reports)
        if self._unsaid:
            vars(reports[0])["ranks_notes"] = self._unsaid.copy()
            self._unsaid.clear()
        quits = [note for _, note in merged_reports.notes_of(outcome, Quit)] if outcome else []
        if not (quits and outcome and outcome.causes[0].headline.endswith(quits[0].summary)):
            for report in reports:
                hooks.pytest_runtest_logreport(report=report)
        if quits:
            pytest.exit(quits[0].reason, quits[0].returncode)
        hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _run_on_ranks(self, item: pytest.Item, nextitem: pytest.Item | None) -> Outcome:
        test = self._planner.plan(item, nextitem)
        request = test.request
        outcome = run_with_restarts(functools.partial(self._attempt, test), request.config.world_size)
        if request.shared and not test.sharer and not hasattr(self._config, "workerinput"):
            self.worlds.retire_shared(lambda config: config == request.config)
        return outcome

    def _attempt(self, test: RankTest, restarts: int, world_size: int) -> Outcome:
        config, task, shared = test.request.config, test.task, test.request.shared
        if restarts:
            config, shared = self._planner.restarted(config, restarts, world_size), False
            task = replace(task, restarts=restarts, next_address=None)
        world = self.worlds.take(config, shared, str(test.item.path))
        kept = False
        try:
            world.send(task)
            outcome = self._follow(test, world)
            kept = shared and _can_go_on(outcome)
            if kept:
                self.worlds.keep(world)
            elif holders := [rank.number for rank in outcome.transcript.ranks if rank.needs_teardown]:
                self._tear_down(world.part(holders))
            return outcome
        finally:
            if not kept:
                world.close()

    def _follow(self, test: RankTest, world: World) -> Outcome:
        if test.upcoming and not test.upcoming.shared:
            self.worlds.start_spare(test.upcoming.config)
        rules = Rules(test.request.timeout, release_peers=True, hidden_folders=RUNNER_FOLDERS)
        with Console(self._config) as console:
            outcome = merged_reports.with_reports_checked(supervise(world, rules, console), self._config)
        for rank in outcome.transcript.ranks:
            self.program.preload(rank.done.imported if isinstance(rank.done, TestDone) else ())
        return outcome

    def _tear_down(self, world: World) -> None:
        world.send(TearDown(folder=self._planner.new_folder()))
        for cause in supervise(world, Rules(_FINAL_TEARDOWN_SECONDS, "explain")).causes[:1]:
            self.note(f"a fixture that shared ranks had kept did not end well: {cause.headline}")

    def finish(self) -> None:
        """Shared ranks still hold fixtures when the run stops early, as under -x."""
        try:
            if not self._interrupted:
                self.worlds.retire_shared()
        finally:
            self.close()

    def close(self) -> None:
        self.worlds.close()
        self.program.pool.close()


def _can_go_on(outcome: Outcome) -> bool:
    """The group is as the next test expects it."""
    if outcome.agreed not in ("passed", "skipped") or outcome.transcript.calls.waiting():
        return False
    return all(isinstance(rank.done, TestDone) and rank.done.has_group for rank in outcome.transcript.ranks)
