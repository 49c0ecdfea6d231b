"""Runs one marked test on its ranks, and reports it as one test."""

import functools
import importlib.util
import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from distrepro._pytest import dependencies, marker
from distrepro._pytest.addresses import AddressBook
from distrepro._pytest.marker import Plan
from distrepro._pytest.messages import Quit, RunTest, TearDown, TestDone
from distrepro._pytest.options import KEY
from distrepro._pytest.supervisor_side import merged_reports, static_skips
from distrepro._pytest.supervisor_side.console import Console
from distrepro._pytest.supervisor_side.program import RUNNER_FOLDERS, PytestProgram
from distrepro._pytest.supervisor_side.world_reuse import Worlds
from distrepro.errors import UserError
from distrepro.frameworks import WorldConfig
from distrepro.ranks.cluster.gpus import NoGpus
from distrepro.ranks.cluster.local import LocalCluster
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.ranks.supervisor.supervision import Outcome, Rules, run_with_restarts, supervise
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost

_FINAL_TEARDOWN_SECONDS = 30


class _Skip(Exception):
    pass


class Launcher:
    def __init__(self, config: pytest.Config, addresses: AddressBook, say: Callable[[str], None]) -> None:
        self._config, self._addresses = config, addresses
        self._options = config.stash[KEY]
        self._unsaid: list[str] = []  # an xdist worker has no terminal, so these go with its next report
        self.note = functools.cache(self._unsaid.append) if hasattr(config, "workerinput") else say
        self.program = PytestProgram(config, self.note)
        cluster = LocalCluster(self.program.starter, self.note)
        self.worlds = Worlds(cluster, self.program, self._tear_down)
        self._seed = secrets.randbits(32)
        self._numbers = itertools.count()
        self._next_sharing: dict[pytest.Item, pytest.Item] | None = None
        self._interrupted = False

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        began, outcome = time.time(), None
        try:
            outcome = self._run_on_ranks(item, nextitem)
            reports = merged_reports.merge_reports(item, outcome, began)
            merged_reports.repeat_warnings(item, outcome)
        except (_Skip, NoGpus) as reason:
            reports = merged_reports.skipped_reports(item, str(reason))
        except UserError as error:
            reports = merged_reports.failed_reports(item, "setup", str(error), began)
        except ZygoteLost as error:
            reports = merged_reports.failed_reports(item, "call", str(error), began)
        except KeyboardInterrupt:
            self._interrupted = True
            raise
        merged_reports.tear_down_local_fixtures(item, nextitem, reports)
        dependencies.record(item, reports)
        if self._unsaid:
            vars(reports[0])["ranks_notes"] = self._unsaid.copy()
            self._unsaid.clear()
        quits = [note for _, note in merged_reports.notes_of(outcome, Quit)] if outcome else []
        if not (quits and outcome and outcome.causes[0].headline.endswith(quits[0].summary)):
            for report in reports:
                item.ihook.pytest_runtest_logreport(report=report)
        if quits:
            pytest.exit(quits[0].reason, quits[0].returncode)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _run_on_ranks(self, item: pytest.Item, nextitem: pytest.Item | None) -> Outcome:
        plan = self._plan(item)
        upcoming = self._plan_if_any(nextitem)
        sharer = self._next_sharer(item, nextitem, plan) if plan.shared else None
        task = RunTest(
            self._addresses.address(item),
            self._addresses.address(sharer) if sharer else None,
            item.location,
            self._seed,
            getattr(self._config.option, "randomly_seed", None),
            dependencies.known(item),
            folder=self._new_folder(),
        )
        rules = Rules(plan.timeout, release_peers=True, hidden_folders=RUNNER_FOLDERS)

        def attempt(restarts: int, world_size: int) -> Outcome:
            is_resized = world_size != plan.config.world_size
            config = self._resized(plan.config, world_size) if is_resized else plan.config
            shared = plan.shared and not is_resized
            world = self.worlds.take(config, shared, str(item.path))
            kept = False
            try:
                world.send(
                    replace(task, restarts=restarts, next_address=task.next_address if shared else None)
                )
                if upcoming and not upcoming.shared:
                    self.worlds.start_spare(upcoming.config)
                with Console(self._config) as console:
                    outcome = merged_reports.with_reports_checked(
                        supervise(world, rules, console), self._config
                    )
                for rank in outcome.transcript.ranks:
                    self.program.preload(rank.done.imported if isinstance(rank.done, TestDone) else ())
                kept = shared and _can_go_on(outcome)
                if kept:
                    self.worlds.keep(world)
                elif holders := [rank.number for rank in outcome.transcript.ranks if rank.needs_teardown]:
                    self._tear_down(world.part(holders))
                return outcome
            finally:
                if not kept:
                    world.close()

        outcome = run_with_restarts(attempt, plan.config.world_size)
        if plan.shared and not sharer and not hasattr(self._config, "workerinput"):
            self.worlds.retire_shared(lambda config: config == plan.config)
        return outcome

    def _plan(self, item: pytest.Item) -> Plan:
        cluster = self.worlds.cluster
        plan = marker.plan_of(item, cluster.size or DEFAULT_RANKS)
        name, size = plan.config.framework, plan.config.world_size
        is_missing = name and not _is_installed(name)
        reason = static_skips.skip_reason(item) if is_missing else static_skips.reason_on_any_rank(item)
        if reason is not None:
            raise _Skip(reason)
        if is_missing:
            raise UserError(f"this test's ranks need {name}, which is not installed: pip install {name}")
        if cluster.size and size > cluster.size:
            raise _Skip(f"it needs {size} ranks, and torchrun started {cluster.size}")
        return replace(plan, config=self._with_backend(plan.config))

    def _resized(self, config: WorldConfig, size: int) -> WorldConfig:
        started = self.worlds.cluster.size
        if started and size > started:
            raise UserError(f"this test resumes on {size} ranks, and torchrun started only {started}")
        return self._with_backend(replace(config, world_size=size))

    def _with_backend(self, config: WorldConfig) -> WorldConfig:
        if config.framework == "jax":
            return config
        return replace(config, backend=self.worlds.cluster.backend(self._options.backend, config.world_size))

    def _plan_if_any(self, item: pytest.Item | None) -> Plan | None:
        try:
            return self._plan(item) if item and marker.is_marked(item) else None
        except (UserError, _Skip):
            return None

    def _next_sharer(self, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan) -> pytest.Item | None:
        """The test that these ranks run next, which tells pytest there what fixtures to keep."""
        upcoming = self._plan_if_any(nextitem)
        if upcoming and upcoming.shared and upcoming.config == plan.config:
            return nextitem
        if hasattr(self._config, "workerinput"):
            return None  # xdist tells a worker of one test ahead, and no more
        if self._next_sharing is None:
            self._next_sharing = {}
            latest: dict[WorldConfig, pytest.Item] = {}
            for each in item.session.items:
                if (its := self._plan_if_any(each)) and its.shared:
                    if its.config in latest:
                        self._next_sharing[latest[its.config]] = each
                    latest[its.config] = each
        return self._next_sharing.get(item)

    def _new_folder(self) -> str:
        factory: Any = getattr(self._config, "_tmp_path_factory", None)
        if factory is None:
            raise UserError("rank tests need pytest's tmpdir plugin, which is turned off")
        return str(factory.getbasetemp() / f"ranks{next(self._numbers)}")

    def _tear_down(self, world: World) -> None:
        world.send(TearDown(folder=self._new_folder()))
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


@functools.cache
def _is_installed(framework: str) -> bool:
    return importlib.util.find_spec(framework) is not None
