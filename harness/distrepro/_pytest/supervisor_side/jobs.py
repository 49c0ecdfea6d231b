"""Works out what each marked test asks for, and the task that its ranks are sent."""

import functools
import importlib.util
import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from distrepro._pytest import dependencies, marker
from distrepro._pytest.addresses import AddressBook
from distrepro._pytest.marker import Plan
from distrepro._pytest.messages import RunTest
from distrepro._pytest.options import KEY
from distrepro._pytest.supervisor_side import static_skips
from distrepro.errors import UserError
from distrepro.frameworks import WorldConfig
from distrepro.ranks.cluster import Cluster, gpus
from distrepro.ranks.limits import DEFAULT_RANKS


class Skip(Exception):
    pass


@dataclass(frozen=True)
class Job:
    item: pytest.Item
    plan: Plan
    upcoming: Plan | None  # the next test's
    sharer: pytest.Item | None  # the test that these ranks run next, which tells pytest there what to keep
    task: RunTest


class Jobs:
    def __init__(self, config: pytest.Config, addresses: AddressBook, cluster: Callable[[], Cluster]) -> None:
        self._config, self._cluster = config, cluster
        self._address = functools.lru_cache(2)(addresses.address)  # each is sent as the next one, too
        self._seed = secrets.randbits(32)
        self._numbers = itertools.count()
        self._next_sharing: dict[pytest.Item, pytest.Item] | None = None

    def job(self, item: pytest.Item, nextitem: pytest.Item | None) -> Job:
        plan, upcoming = self._plan(item), self._plan_if_any(nextitem)
        if upcoming and upcoming.shared and plan.shared and upcoming.config == plan.config:
            sharer = nextitem
        else:
            sharer = self._later_sharer(item) if plan.shared else None
        task = RunTest(
            self._address(item),
            self._address(sharer) if sharer else None,
            item.location,
            self._seed,
            getattr(self._config.option, "randomly_seed", None),
            dependencies.known(item),
            gpus_hidden=plan.config.backend != "nccl" and gpus.can_see_any(),
            folder=self.new_folder(),
        )
        return Job(item, plan, upcoming, sharer, task)

    def _plan(self, item: pytest.Item) -> Plan:
        started = self._cluster().size
        plan = marker.plan_of(item, started or DEFAULT_RANKS)
        name, size = plan.config.framework, plan.config.world_size
        is_missing = name and not _is_installed(name)
        reason = static_skips.skip_reason(item) if is_missing else static_skips.reason_on_any_rank(item)
        if reason is not None:
            raise Skip(reason)
        if is_missing:
            raise UserError(f"this test's ranks need {name}, which is not installed: pip install {name}")
        if started and size > started:
            raise Skip(f"it needs {size} ranks, and torchrun started {started}")
        return replace(plan, config=self._with_backend(plan.config))

    def restarted(self, config: WorldConfig, restarts: int, size: int) -> WorldConfig:
        started = self._cluster().size
        if started and size > started:
            raise UserError(f"this test resumes on {size} ranks, and torchrun started only {started}")
        return self._with_backend(replace(config, world_size=size, launch=restarts))

    def _with_backend(self, config: WorldConfig) -> WorldConfig:
        if config.framework == "jax":
            return config
        wanted = self._config.stash[KEY].backend
        backend = self._cluster().backend(wanted, config.world_size)
        return replace(config, backend=backend, gloo_for_cpu=wanted == "auto" and backend == "nccl")

    def _plan_if_any(self, item: pytest.Item | None) -> Plan | None:
        try:
            return self._plan(item) if item and marker.is_marked(item) else None
        except (UserError, Skip):
            return None

    def _later_sharer(self, item: pytest.Item) -> pytest.Item | None:
        if hasattr(self._config, "workerinput"):
            return None  # xdist tells a worker of one test ahead, and no more
        if self._next_sharing is None:
            self._next_sharing = {}
            latest: dict[WorldConfig, pytest.Item] = {}
            for each in itertools.dropwhile(lambda each: each is not item, item.session.items):
                if (its := self._plan_if_any(each)) and its.shared:
                    if its.config in latest:
                        self._next_sharing[latest[its.config]] = each
                    latest[its.config] = each
        return self._next_sharing.get(item)

    def new_folder(self) -> str:
        factory: Any = getattr(self._config, "_tmp_path_factory", None)
        if factory is None:
            raise UserError("rank tests need pytest's tmpdir plugin, which is turned off")
        return f"{factory.getbasetemp()}/ranks{next(self._numbers)}"


@functools.cache
def _is_installed(framework: str) -> bool:
    return importlib.util.find_spec(framework) is not None
