"""What the adapters are given: it turns the processes that a harness starts into ranks."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing import context
from typing import Any

import pytest

from distrepro._pytest.adoption.launch import AdoptionLog, CannotAdopt, Launch, LaunchSpec
from distrepro._pytest.options import KEY
from distrepro.errors import UserError
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import ZygotePool


@dataclass
class RunningTest:
    item: pytest.Item
    first_launch: int  # the numbers below it went to fixtures that outlive a test
    launches: list[Launch] = field(default_factory=list)
    is_adopted: bool = False
    own_way: str | None = None  # why it could not be adopted

    @property
    def next_launch(self) -> int:
        return self.first_launch + len(self.launches)


class Adopter:
    def __init__(self, config: pytest.Config) -> None:
        self._start = config.stash[KEY].ranks.start
        self.log = AdoptionLog()
        self.test: RunningTest | None = None
        self._patches = pytest.MonkeyPatch()
        self._pools: list[ZygotePool] = []
        self._live: list[Launch] = []
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._starting = threading.local()
        for kind in (context.SpawnProcess, context.ForkServerProcess):
            self.patch(kind, "_Popen", staticmethod(self._popen(vars(kind)["_Popen"].__func__)))

    def patch(self, owner: object, name: str, value: object) -> None:
        """Until the run ends."""
        self._patches.setattr(owner, name, value)

    def start(
        self, spec: LaunchSpec, begin: Callable[[], object], own_way: Callable[[], object] | None = None
    ) -> Launch | None:
        """`begin` starts the processes. Where they cannot be ranks, `own_way` runs, or else `begin` again."""
        test = self.test
        if test and os.getpid() == self._pid:
            try:
                with self._lock:
                    return self._launch(test, spec, begin)
            except (CannotAdopt, ZygoteLost, UserError) as reason:
                self.leave_alone(str(reason).partition("\n")[0])
        (own_way or begin)()
        return None

    def leave_alone(self, reason: str) -> None:
        if self.test:
            self.test.own_way = self.test.own_way or reason

    def count_as_adopted(self) -> None:
        if self.test:
            self.test.is_adopted = True

    def _launch(self, test: RunningTest, spec: LaunchSpec, begin: Callable[[], object]) -> Launch | None:
        launch = Launch(test.item, spec, self._idle_pool(), self.log, test.next_launch)
        with contextlib.ExitStack() as undo:
            undo.callback(launch.abandon)
            with self._taking_processes(launch):
                begin()
            if not launch.children:
                self.leave_alone("it starts its processes by forking, or from other threads")
                return None
            if len(launch.children) < spec.size:
                raise CannotAdopt("it starts fewer processes than it has ranks")
            launch.run()
            undo.pop_all()
        self._live.append(launch)
        test.launches.append(launch)
        test.is_adopted = True
        return launch

    @contextlib.contextmanager
    def _taking_processes(self, launch: Launch) -> Iterator[None]:
        self._starting.launch = launch
        try:
            yield
        finally:
            del self._starting.launch

    def _popen(self, own_way: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def popen(process: Any) -> Any:
            launch = getattr(self._starting, "launch", None)
            return launch.adopt(process) if launch else own_way(process)

        return popen

    def _idle_pool(self) -> ZygotePool:
        """A pool may end or question its zygotes, which ranks that still run would not survive."""
        for launch in [launch for launch in self._live if launch.supervision.is_over]:
            launch.supervision.close()
            self._live.remove(launch)
        busy = [launch.pool for launch in self._live]
        if all(pool in busy for pool in self._pools):
            self._pools.append(ZygotePool(self._start, self.log.notes.append))
        return next(pool for pool in self._pools if pool not in busy)

    def close(self) -> None:
        self._patches.undo()
        while self._live:
            self._live.pop().supervision.close()
        while self._pools:
            self._pools.pop().close()
