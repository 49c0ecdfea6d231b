"""A rank's life: join the group, and run tasks until the supervisor ends it."""

import contextlib
import ctypes
import faulthandler
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from distrepro import frameworks
from distrepro.ranks.limits import checked_count
from distrepro.ranks.worker import current_task, loopback, processes, unmocked
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.messages import Done, Failed, Hello, Importing, Leave, Restarting, Task, Withdrew
from distrepro.ranks.worker.unmocked import Real
from distrepro.ranks.worker.watching import collectives
from distrepro.ranks.worker.watching.import_hooks import Heartbeat
from distrepro.ranks.worker.watching.races.watch import RaceWatch
from distrepro.world_config import RankConfig

__builtins__ = unmocked.BUILTINS

MAX_MESSAGE_TEXT = 2**20
_OUR_FILES = (str(Path(__file__).parents[2]) + os.sep, "<frozen runpy")
_libc = ctypes.CDLL(None)


class RankProcess:
    """Makes this process a rank. `fds` are the pipe for its stacks and, on rank 0, perhaps a listener."""

    def __init__(self, channel: Channel, config: RankConfig, fds: Sequence[int]) -> None:
        self.stack_fd, *listener = fds
        self.channel, self.config = channel, replace(config, listener=listener[0] if listener else None)
        self.before_done: list[Callable[[], None]] = []
        self._joined = self._has_failed = self._has_withdrawn = False
        self._pid = Real.getpid()
        os.environ.update(config.variables)
        self._catch_faults()
        processes.adopt_orphans()
        channel.send(Hello(self._pid))
        has_server = config.has_torch_group and not config.store_path
        loopback.keep_stores_local(config.port if has_server else None)
        collectives.report_to(channel if config.check_collectives else None, config.rank, config.world_size)
        self.races = RaceWatch(channel.send)

    def join(self) -> None:
        if not self._joined:
            self._joined = True
            with self.failing_to_start():
                frameworks.join(self.config)
                if self.config.check_races:
                    self.races.start()

    @contextlib.contextmanager
    def failing_to_start(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report_exception(error, "start")
            self.finish(Done("failed"))
            self.wait_to_be_ended()

    def tasks(self) -> Iterator[Task]:
        """The tasks that the supervisor sends, until it says to leave."""
        self.join()
        sys.meta_path.insert(0, Heartbeat(self._say_importing))
        while isinstance(task := self.channel.receive(Task, Leave), Task):
            self._catch_faults()  # again, since test runners and some imports install their own handlers
            current_task.running = current_task.RunningTask(
                self.config.rank, self.config.world_size, task.folder, task.restarts, self._await_restart
            )
            self.begin_task()
            yield task

    def begin_task(self) -> None:
        self._has_failed = self._has_withdrawn = False
        collectives.say_if_off()

    def _catch_faults(self) -> None:
        faulthandler.enable(self.stack_fd, all_threads=True)
        faulthandler.register(processes.STACK_SIGNAL, self.stack_fd, all_threads=True)

    def _end_if_forked(self) -> None:
        if Real.getpid() != self._pid:  # a test's own fork ran on past the test, and is not the rank
            Real.exit(0)

    def tell(self, message: Message) -> None:
        self._end_if_forked()
        if isinstance(message, Failed | Withdrew):
            self.races.forget()
        self._has_failed |= isinstance(message, Failed)
        self._has_withdrawn |= isinstance(message, Withdrew)
        self.channel.send(message)

    def report_exception(self, error: BaseException, phase: str) -> None:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_ours(frame.filename)]
        listing = traceback.TracebackException.from_exception(error)
        listing.stack = traceback.StackSummary.from_list(frames)
        message = "".join(traceback.format_exception_only(error)).strip()
        failure = Failed(
            phase=phase,
            summary=(message if isinstance(error, SyntaxError) else error_text(error))[:MAX_MESSAGE_TEXT],
            detail="".join(listing.format())[-MAX_MESSAGE_TEXT:],
            line=f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "",
            callers=" < ".join(frame.name for frame in reversed(frames)),
            is_import_error=isinstance(error, ImportError | SyntaxError),
        )
        self.tell(failure)

    def finish(self, done: Done) -> None:
        self._end_if_forked()
        task = current_task.running
        if task and task.restarts_reached < task.restarts and not (self._has_failed or self._has_withdrawn):
            self.tell(Failed("call", "the new ranks never reached the check that asked for the restart"))
        self.races.end_task()
        for action in self.before_done:
            action()
        for stream in (sys.stdout, sys.stderr):
            with Real.suppress(Exception):
                stream.flush()
        _libc.fflush(None)  # what C code printed would be lost in the kill
        # A failure is said twice, so that no one lost message can make a pass of it.
        outcome = "failed" if self._has_failed else done.outcome
        self.tell(type(done)(**{**vars(done), "outcome": outcome}))

    def wait_to_be_ended(self) -> NoReturn:
        while self.channel.read():
            pass
        Real.exit(1)

    def _say_importing(self) -> None:
        if Real.getpid() == self._pid:
            self.channel.send(Importing())

    def _await_restart(self, world_size: int | None) -> NoReturn:
        size = self.config.world_size if world_size is None else checked_count(world_size, "world_size")
        self.finish(Restarting("restart", world_size=size))
        self.wait_to_be_ended()


def is_ours(filename: str) -> bool:
    return filename.startswith(_OUR_FILES)


def error_text(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "<its message cannot be printed>"
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
