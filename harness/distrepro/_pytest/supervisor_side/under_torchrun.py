"""pytest started by torchrun: rank 0's process supervises, and the others lend it their ranks."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict

import pytest

from distrepro._pytest import marker
from distrepro._pytest.options import KEY
from distrepro._pytest.silence import silence
from distrepro._pytest.supervisor_side.launcher import Launcher
from distrepro._pytest.supervisor_side.program import Zygotes
from distrepro.errors import UserError
from distrepro.ranks.cluster import gpus, relay
from distrepro.ranks.cluster.torchrun import Leader, Worker, join_as_follower
from distrepro.ranks.supervisor.rank_handle import LocalMember
from distrepro.ranks.supervisor.world import Crew, Shape
from distrepro.ranks.worker.channel import Message


class UnderTorchrun:
    """Without a marked test or a case it changes nothing: those tests may be using torchrun's group."""

    def __init__(self, config: pytest.Config, launcher: Callable[[], Launcher]) -> None:
        self._config, self._launcher = config, launcher
        self._worker = Worker.from_environment()
        self._leader: Leader | None = None
        self._session: pytest.Session | None = None
        self._end_silence: Callable[[], str] = str

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        if self._worker.rank:
            self._end_silence = silence(self._config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        ours = any(marker.is_marked(item) or hasattr(item, "case_file") for item in session.items)
        if ours and not self._config.option.collectonly:
            try:
                self._take_part()
            except UserError as error:
                self._show_what_was_held_back()
                raise pytest.UsageError(str(error)) from error
        self._show_what_was_held_back()
        return (yield)

    def _take_part(self) -> None:
        if hasattr(self._config, "workerinput"):
            raise UserError("under torchrun, tests run one at a time: leave out -n")
        launcher = self._launcher()
        backend = gpus.backend_for(sys.executable, "auto", self._worker.local_size)
        if self._worker.rank == 0:
            self._leader = Leader(self._worker, backend)
            launcher.crews.site = _Cluster(self._leader, launcher.zygotes, self._config.stash[KEY].nproc)
            return
        try:
            seat_rank = functools.partial(_seat, launcher.zygotes, listener=None)
            status = relay.serve_leader(*join_as_follower(self._worker, backend), seat_rank)
        finally:
            launcher.close()
        os._exit(status)  # no report, and no file, from this process

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._show_what_was_held_back()

    def _show_what_was_held_back(self) -> None:
        if text := self._end_silence():
            self._config.get_terminal_writer().write(text)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """Only now: torchrun kills every worker as soon as one fails, and the report has to be out."""
        if self._leader and self._session:
            sys.stdout.flush()
            self._leader.dismiss(int(self._session.exitstatus))


class _Cluster:
    def __init__(self, leader: Leader, zygotes: Zygotes, nproc: int | None) -> None:
        self._leader, self._zygotes = leader, zygotes
        self.usual_size = len(leader.workers)
        if nproc and nproc > self.usual_size:
            raise UserError(f"--nproc is {nproc}, and torchrun started only {self.usual_size} ranks")

    def backend(self, requested: str, world_size: int) -> str:
        without = [worker.rank for worker in self._leader.workers[:world_size] if worker.backend != "nccl"]
        if requested == "nccl" and without:
            raise gpus.NoGpus(f"cannot use NCCL: the machine of rank {without[0]} lacks a GPU for each rank")
        return "gloo" if without or requested == "gloo" else "nccl"

    def refusal(self, world_size: int) -> str | None:
        too_many = world_size > self.usual_size
        return f"it needs {world_size} ranks, and torchrun started {self.usual_size}" if too_many else None

    def start(self, shape: Shape, files: Sequence[str]) -> Crew:
        request = {"shape": asdict(shape), "files": list(files), "preload": self._zygotes.wanted}
        return self._leader.start_crew(shape, request, lambda own, fd: _seat(self._zygotes, own, fd))


def _seat(zygotes: Zygotes, request: Message, listener: int | None) -> LocalMember:
    zygotes.want(request["preload"])
    files = [file for file in request["files"] if os.path.exists(file)]
    return LocalMember(*zygotes.ready(request["shape"]["framework"], files), request["seat"], listener)
