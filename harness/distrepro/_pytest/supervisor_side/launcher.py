"""Runs one marked test on its ranks, and reports it as one test."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import secrets
import time
from dataclasses import dataclass
from typing import Any

import pytest

from distrepro._pytest import marker
from distrepro._pytest.addresses import AddressBook
from distrepro._pytest.options import KEY
from distrepro._pytest.supervisor_side import merged_reports
from distrepro._pytest.supervisor_side.console import Console
from distrepro._pytest.supervisor_side.program import Zygotes
from distrepro._pytest.supervisor_side.world_reuse import Crews, ThisMachine
from distrepro.errors import UserError
from distrepro.ranks.cluster.gpus import NoGpus
from distrepro.ranks.supervisor.supervision import Outcome, Rules, run_job, run_with_restarts, supervise
from distrepro.ranks.supervisor.world import Crew, Shape
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost

_FINAL_TEARDOWN_SECONDS = 30


class _Skip(Exception):
    pass


@dataclass(frozen=True)
class _Plan:
    shape: Shape
    shared: bool
    timeout: float | None


class Launcher:
    def __init__(self, config: pytest.Config, addresses: AddressBook) -> None:
        self._config, self._addresses = config, addresses
        self._options = config.stash[KEY]
        self._unsaid: list[str] = []
        note = functools.cache(self._unsaid.append)
        self.zygotes = Zygotes(config, note)
        site = ThisMachine(self.zygotes, note, functools.cache(self._announce))
        self.crews = Crews(site, self.zygotes, self._tear_down)
        self._seed = secrets.randbits(32)
        self._numbers = itertools.count()
        self._next_sharing: dict[pytest.Item, pytest.Item] | None = None
        self._interrupted = False

    def warm_up(self) -> None:
        self.zygotes.warm_up()

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        began, outcome = time.time(), None
        try:
            outcome = self._run_on_ranks(item, nextitem)
            reports = merged_reports.merged_reports(
                item, outcome, began, self._config.getoption("capture") != "no"
            )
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
        if self._unsaid:
            vars(reports[0])["ranks_notes"] = self._unsaid.copy()
            self._unsaid.clear()
        quits = merged_reports.notes_of(outcome, "quit") if outcome else []
        if not (quits and outcome and outcome.causes[0].headline.endswith(quits[0][1]["summary"])):
            for report in reports:
                item.ihook.pytest_runtest_logreport(report=report)
        if quits:
            pytest.exit(quits[0][1]["reason"], quits[0][1]["returncode"])
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _run_on_ranks(self, item: pytest.Item, nextitem: pytest.Item | None) -> Outcome:
        plan = self._plan(item)
        upcoming = self._plan_if_any(nextitem)
        sharer = self._next_sharer(item, nextitem, plan) if plan.shared else None
        job = {
            "address": self._addresses.address(item),
            "next": sharer and self._addresses.address(sharer),
            "folder": self._new_folder(),
            "location": item.location,
            "seed": self._seed,
            "randomly_seed": getattr(self._config.option, "randomly_seed", None),
        }
        rules = Rules(plan.timeout, release_peers=True)

        def attempt(restarts: int) -> Outcome:
            crew = self.crews.take(plan.shape, plan.shared, str(item.path))
            kept = False
            try:
                crew.send("job", **job, restarts=restarts)
                if upcoming and not upcoming.shared:
                    self.crews.start_spare(upcoming.shape)
                with Console(self._config) as console:
                    outcome = supervise(crew, rules, console)
                done = [rank.done for rank in outcome.record.ranks if rank.done]
                self.zygotes.want(module for message in done for module in message.get("imported", ()))
                kept = plan.shared and _can_go_on(outcome)
                if kept:
                    self.crews.keep(crew)
                elif holders := [n for n, rank in enumerate(outcome.record.ranks) if rank.holds_fixtures]:
                    self._tear_down(crew.part(holders))
                return outcome
            finally:
                if not kept:
                    crew.close()

        outcome = run_with_restarts(attempt)
        if plan.shared and not sharer and not hasattr(self._config, "workerinput"):
            self.crews.retire_shared(lambda shape: shape == plan.shape)
        return outcome

    def _plan(self, item: pytest.Item) -> _Plan:
        request, site = marker.request_of(item), self.crews.site
        if request.framework and not _is_installed(request.framework):
            if reason := merged_reports.skip_reason(item):
                raise _Skip(reason)
            name = request.framework
            raise UserError(f"this test's ranks need {name}, which is not installed: pip install {name}")
        size = request.world_size or self._options.nproc or site.usual_size
        if refusal := site.refusal(size):
            raise _Skip(refusal)
        backend = "gloo" if request.framework == "jax" else site.backend(self._options.backend, size)
        shape = Shape(size, request.framework, backend, request.devices, request.check_collectives)
        return _Plan(shape, request.shared, request.timeout)

    def _plan_if_any(self, item: pytest.Item | None) -> _Plan | None:
        try:
            return self._plan(item) if item and marker.is_marked(item) else None
        except (UserError, _Skip):
            return None

    def _next_sharer(
        self, item: pytest.Item, nextitem: pytest.Item | None, plan: _Plan
    ) -> pytest.Item | None:
        """The test that these ranks run next, which tells pytest there what fixtures to keep."""
        upcoming = self._plan_if_any(nextitem)
        if upcoming and upcoming.shared and upcoming.shape == plan.shape:
            return nextitem
        if hasattr(self._config, "workerinput"):
            return None  # xdist tells a worker of one test ahead, and no more
        if self._next_sharing is None:
            self._next_sharing = {}
            latest: dict[Shape, pytest.Item] = {}
            for each in item.session.items:
                if (its := self._plan_if_any(each)) and its.shared:
                    if its.shape in latest:
                        self._next_sharing[latest[its.shape]] = each
                    latest[its.shape] = each
        return self._next_sharing.get(item)

    def _new_folder(self) -> str:
        factory: Any = getattr(self._config, "_tmp_path_factory", None)
        if factory is None:
            raise UserError("rank tests need pytest's tmpdir plugin, which is turned off")
        return str(factory.getbasetemp() / f"ranks{next(self._numbers)}")

    def _tear_down(self, crew: Crew) -> None:
        job = {"address": None, "folder": self._new_folder(), "restarts": 0}
        run_job(crew, job, Rules(_FINAL_TEARDOWN_SECONDS, "explain"))

    def _announce(self, line: str) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line(f"distrepro: {line}")

    def finish(self) -> None:
        """Shared ranks still hold fixtures when the run stops early, as under -x."""
        try:
            if not self._interrupted:
                self.crews.retire_shared()
        finally:
            self.close()

    def close(self) -> None:
        self.crews.close()
        self.zygotes.close()


def _can_go_on(outcome: Outcome) -> bool:
    """The group is as the next test expects it."""
    if outcome.agreed not in ("passed", "skipped") or outcome.record.calls.unpaired():
        return False
    return all(rank.done and rank.done["has_group"] for rank in outcome.record.ranks)


@functools.cache
def _is_installed(framework: str) -> bool:
    return importlib.util.find_spec(framework) is not None
