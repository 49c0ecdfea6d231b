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
from distrepro._pytest.marker import RankRequest
from distrepro._pytest.messages import RunTest
from distrepro._pytest.options import KEY
from distrepro._pytest.supervisor_side import static_skips
from distrepro.errors import UserError
from distrepro.ranks.cluster import Cluster, gpus
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.world_config import WorldConfig


class Skip(Exception):
    pass


@dataclass(frozen=True)
class RankTest:
    item: pytest.Item
    request: RankRequest
    upcoming: RankRequest | None  # the next test's
    sharer: pytest.Item | None  # the test that these ranks run next, which tells pytest there what to keep
    task: RunTest


class RankTestPlanner:
    def __init__(self, config: pytest.Config, addresses: AddressBook, cluster: Callable[[], Cluster]) -> None:
        self._config, self._cluster = config, cluster
        self._address = functools.cache(addresses.address)
        self._requests: dict[tuple[pytest.Item, int], RankRequest] = {}
        self._seed = secrets.randbits(32)
        self._numbers = itertools.count()
        self._next_sharing: dict[pytest.Item, pytest.Item] | None = None

    def plan(self, item: pytest.Item, nextitem: pytest.Item | None) -> RankTest:
        request = self._request(item)
        upcoming = self._request_if_any(nextitem)
        sharer = self._later_sharer(item) if request.shared else None
        if upcoming and upcoming.shared and request.shared and upcoming.config == request.config:
            sharer = nextitem
        elif not upcoming:  # a test that runs in this process may hide a GPU
            self._requests.clear()
        task = RunTest(
            self._address(item),
            self._address(sharer) if sharer else None,
            item.location,
            self._seed,
            getattr(self._config.option, "randomly_seed", None),
            dependencies.known(item),
            gpus_hidden=request.config.backend != "nccl" and gpus.can_see_any(),
            folder=self.new_folder(),
        )
        return RankTest(item, request, upcoming, sharer, task)

    def _request(self, item: pytest.Item) -> RankRequest:
        key = item, len(list(item.iter_markers()))  # a hook may add a skip after an earlier test has failed
        if key not in self._requests:
            self._requests[key] = self._read_request(item)
        return self._requests[key]

    def _read_request(self, item: pytest.Item) -> RankRequest:
        started = self._cluster().size
        request = marker.request_of(item, started or DEFAULT_RANKS)
        name, size = request.config.framework, request.config.world_size
        is_missing = name and not _is_installed(name)
        reason = static_skips.skip_reason(item) if is_missing else static_skips.reason_on_any_rank(item)
        if reason is not None:
            raise Skip(reason)
        if is_missing:
            raise UserError(f"this test's ranks need {name}, which is not installed: pip install {name}")
        if started and size > started:
            raise Skip(f"it needs {size} ranks, and torchrun started {started}")
        return replace(request, config=self._with_backend(request.config))

    def restarted(self, config: WorldConfig, restarts: int, size: int) -> WorldConfig:
        started = self._cluster().size
        if started and size > started:
            raise UserError(f"this test resumes on {size} ranks, and torchrun started only {started}")
        return self._with_backend(replace(config, world_size=size, launch=restarts))

    def _with_backend(self, config: WorldConfig) -> WorldConfig:
        if config.framework == "jax":
            return config
        wanted = self._config.stash[KEY].ranks.backend
        backend = self._cluster().backend(wanted, config.world_size)
        return replace(config, backend=backend, gloo_for_cpu=wanted == "auto" and backend == "nccl")

    def _request_if_any(self, item: pytest.Item | None) -> RankRequest | None:
        try:
            return self._request(item) if item and marker.is_marked(item) else None
        except (UserError, Skip):
            return None

    def _later_sharer(self, item: pytest.Item) -> pytest.Item | None:
        if hasattr(self._config, "workerinput"):
            return None  # xdist tells a worker of one test ahead, and no more
        if self._next_sharing is None:
            self._next_sharing = {}
            latest: dict[WorldConfig, pytest.Item] = {}
            for each in itertools.dropwhile(lambda each: each is not item, item.session.items):
                if (its := self._request_if_any(each)) and its.shared:
                    # Both are kept, and cost far less in this loop than between tests, where the ranks wait.
                    _ = each.location, self._address(each)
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
