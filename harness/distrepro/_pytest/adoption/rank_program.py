"""On a rank: runs a `multiprocessing.Process` as the interpreter that it asked for would have."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import process as mp_process
from multiprocessing import resource_tracker, spawn, util
from typing import Any, NoReturn

from distrepro._pytest.adoption import shutdown
from distrepro.ranks.worker import current_task, processes, unmocked
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.forking import fork_safety, inheritance, lazy_imports, rank_variables
from distrepro.ranks.worker.forking.zygote import serve
from distrepro.ranks.worker.messages import Done, Leave, Note, Task, Withdrew
from distrepro.ranks.worker.rank import RankProcess
from distrepro.ranks.worker.unmocked import Real

__builtins__ = unmocked.BUILTINS

# An interpreter takes about this long to shut down, and peers rely on it: rank 0 often holds their store.
_LINGER = 0.5


class RunProcess(Task):  # `Descriptors` follow
    descriptors: int  # the pickles, the parent's sentinel, the resource tracker, and then the process's own
    changes: dict[str, str | None]  # to the environment
    is_forked: bool
    error_code: int | None  # the harness exits with it while it handles a test's exception
    skip_codes: Sequence[int]


class Descriptors(Message):
    fds: Sequence[int]


class Imported(Note):  # parts of torch, which a zygote may import for later ranks
    modules: Sequence[str]


@dataclass(frozen=True)
class Inherited:
    """A descriptor in a pickle."""

    index: int

    def detach(self) -> int:
        return this_rank.fds[self.index]


class AdoptedRank:
    def __init__(self, process: RankProcess) -> None:
        self._process = process
        task = next(process.tasks(), None)
        if not isinstance(task, RunProcess):
            Real.exit(1)
        self._task = task
        self._pid = Real.getpid()
        current_task.running = None  # nobody would start these ranks again
        self.fds: list[int] = []
        while len(self.fds) < task.descriptors and (more := process.channel.receive(Descriptors)):
            self.fds += more.fds

    def run(self) -> NoReturn:
        pickles, parent_sentinel, tracker = self.fds[:3]
        rank_variables.change(self._task.changes)
        vars(resource_tracker._resource_tracker)["_fd"] = tracker
        if self._task.is_forked:
            shutdown.take_over_from_zygote()
        with self._reporting():
            process = _load(pickles)
        if self._process.config.rank == 0:
            self._process.tell(Imported(_parts_of_torch()))
        vars(process)["run"] = self._reporting()(process.run)
        code = process._bootstrap(parent_sentinel)
        is_spawned = process._start_method == "spawn"  # a fork server's children run no exit handlers
        if is_spawned and not self._task.is_forked:
            sys.exit(code)
        if is_spawned:
            shutdown.shut_down(keep=self._process)
        else:
            vars(util)["_exit_function"]()
        if Real.getpid() == self._pid:
            has_failed = code != 0 and code not in self._task.skip_codes
            self._process.races.forget()
            self._process.begin_task()
            self._process.finish(Done("passed", needs_teardown=not has_failed))
            if not has_failed:
                processes.is_readable(self._process.channel.fileno(), _LINGER)
        Real.exit(code)

    @contextlib.contextmanager
    def test(self, waits: bool = False) -> Iterator[None]:
        """For a process that outlives a test. With `waits`, it goes on only once all ranks have passed."""
        self._process.begin_task()
        try:
            with self._reporting():
                yield
        except BaseException:
            self._process.finish(Done("passed"))
            raise
        self._process.finish(Done("passed", needs_teardown=waits))
        if waits:
            self._process.channel.receive(Leave)

    def skip(self) -> None:
        self._process.tell(Withdrew("skipped", ""))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except SystemExit as ending:
            if ending.code in self._task.skip_codes:
                self.skip()
            elif ending.code == self._task.error_code and ending.__context__:
                self._process.report_exception(ending.__context__, "call")
            elif ending.code:
                self._process.races.forget()
            raise
        except BaseException as error:
            self._process.report_exception(error, "call")
            raise
        finally:
            self._process.races.end_task()
            self._process.tell(Imported(lazy_imports.done_here()))


this_rank: AdoptedRank
Prepare = Callable[[Any], None]  # an adapter's own step on a rank, given the process before it runs


def run_zygote(channel: Channel, lifeline: int) -> NoReturn:
    fork_safety.watch_imports()
    rank_variables.watch_everything()
    inheritance.stock_takers.append(shutdown.take_stock)
    run_rank(serve(channel, lifeline))


def run_rank(process: RankProcess) -> NoReturn:
    global this_rank
    this_rank = AdoptedRank(process)
    this_rank.run()


def _load(pickles: int) -> Any:
    state = vars(mp_process.current_process())
    state["_inheriting"] = True
    with os.fdopen(pickles, "rb") as file:
        spawn.prepare(pickle.load(file))
        process, prepare = pickle.load(file)
    del state["_inheriting"]
    if prepare:
        prepare(process)
    return process


def _parts_of_torch() -> list[str]:
    """Without its test helpers, whose imports change settings."""
    return [
        name
        for name, module in list(sys.modules.items())
        if name.startswith("torch.") and not name.startswith("torch.testing._internal")
        if "__cached__" in getattr(module, "__dict__", ())
    ]
