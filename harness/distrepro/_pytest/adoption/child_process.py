"""What a `multiprocessing.Process` holds in place of the child that it would have started."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import tempfile
import types
import weakref
from multiprocessing import context, reduction, resource_tracker, spawn
from typing import TYPE_CHECKING, Any

from distrepro._pytest.adoption.rank_program import Descriptors, Inherited, Prepare, RunProcess
from distrepro.ranks.supervisor.rank_handle import LocalHandle

if TYPE_CHECKING:
    from distrepro._pytest.adoption.launch import Launch

_FDS_A_MESSAGE = 16


class ChildProcess:
    """It has the methods of `multiprocessing.popen_fork.Popen`."""

    DupFd = Inherited
    pid: int
    handle: LocalHandle

    def __init__(self, launch: Launch, rank: int) -> None:
        self.launch, self._rank = launch, rank
        self.returncode: int | None = None
        self.sentinel, self._exit_bell = os.pipe()
        self.close = weakref.finalize(self, os.close, self.sentinel)
        self.fds: list[int] = []  # copies of those that the rank is to inherit

    def pack(self, process: Any, prepare: Prepare | None) -> list[str]:
        """Returns the modules that unpickling the process will import."""
        # pytest is the main module, and a child has no use for it.
        data = spawn.get_preparation_data(process.name)
        preparation = {name: value for name, value in data.items() if not name.startswith("init_main")}
        with tempfile.TemporaryFile() as file:
            for fd in (file.fileno(), self.launch.parent_sentinel, resource_tracker.getfd()):
                self.duplicate_for_child(fd)
            pickler = _Pickler(file)
            context.set_spawning_popen(self)  # type: ignore[arg-type]
            try:
                pickle.dump(preparation, file)
                pickler.dump((process, prepare))
            finally:
                context.set_spawning_popen(None)
            file.seek(0)
        return list(pickler.modules)

    def duplicate_for_child(self, fd: Any) -> int:
        self.fds.append(os.dup(fd))
        return len(self.fds) - 1

    def send(self, task: RunProcess) -> None:
        self.handle.channel.send(task)
        for start in range(0, len(self.fds), _FDS_A_MESSAGE):
            self.handle.channel.send(Descriptors(self.fds[start : start + _FDS_A_MESSAGE]))
        self._close_copies()

    def exited(self, code: int) -> None:
        self._close_copies()
        if self.returncode is None:
            self.returncode = code
            with contextlib.suppress(BrokenPipeError):
                os.write(self._exit_bell, b"\0")  # closing is not enough once the test has forked
            os.close(self._exit_bell)

    def _close_copies(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            self.launch.wait(lambda: self.returncode is not None, timeout)
        return self.returncode

    def interrupt(self) -> None:
        self.handle.signal(signal.SIGINT)

    def terminate(self) -> None:
        self._end(signal.SIGTERM)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def _end(self, number: int) -> None:
        if self.returncode is None:
            self.launch.supervision.disown(self._rank)
            self.handle.signal(number)


class _Pickler(reduction.ForkingPickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.modules: dict[str, None] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__:
            self.modules[value.__module__] = None
        return NotImplemented
