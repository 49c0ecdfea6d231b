"""pytest started by torchrun: rank 0's process supervises, and the others lend it their ranks."""

import os
import sys
from collections.abc import Callable, Generator

import pytest

from distrepro._pytest import marker
from distrepro._pytest.options import KEY
from distrepro._pytest.supervisor_side.launcher import Launcher
from distrepro._pytest.terminal import silence
from distrepro.errors import UserError
from distrepro.ranks.cluster import gpus
from distrepro.ranks.cluster.torchrun import TorchrunCluster, TorchrunWorker, follow_leader


class UnderTorchrun:
    """Without a marked test or a case it changes nothing: those tests may be using torchrun's group."""

    def __init__(self, config: pytest.Config, launcher: Callable[[], Launcher]) -> None:
        self._config, self._launcher = config, launcher
        self._worker = TorchrunWorker.from_environment()
        self._cluster: TorchrunCluster | None = None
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
            self._cluster = TorchrunCluster(self._worker, backend, launcher.program.starter, launcher.note)
            launcher.worlds.cluster = self._cluster
            nproc, size = self._config.stash[KEY].ranks.nproc, self._worker.world_size
            if nproc and nproc > size:
                raise UserError(f"--nproc is {nproc}, and torchrun started only {size} ranks")
            return
        try:
            status = follow_leader(self._worker, backend, launcher.program.starter)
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
        if self._cluster and self._session:
            sys.stdout.flush()
            self._cluster.dismiss(int(self._session.exitstatus))
