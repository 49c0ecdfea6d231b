"""A rank's life: take a seat, join the group, run jobs until the supervisor ends it."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from os import getpid  # by name: tests replace `os.getpid`
from pathlib import Path
from typing import Any, NoReturn

from distrepro import frameworks
from distrepro.ranks.worker import collectives, current_task, loopback, processes
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.import_hooks import Heartbeat

MAX_MESSAGE_TEXT = 2**20
_libc = ctypes.CDLL(None)


@dataclass
class Seat:
    channel: Channel
    place: frameworks.Place
    stack_fd: int
    joined: bool = False
    before_done: list[Callable[[], None]] = field(default_factory=list)
    pid: int = field(default_factory=getpid)

    def join(self) -> None:
        if not self.joined:
            self.joined = True
            with self.failing_to_start():
                frameworks.join(self.place)

    @contextlib.contextmanager
    def failing_to_start(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report_exception(error, "start")
            self.finish("failed")
            self.wait_to_be_ended()

    def jobs(self) -> Iterator[Message]:
        """The jobs that the supervisor sends, until it says to exit."""
        self.join()
        sys.meta_path.insert(0, Heartbeat(self._say_importing))
        while (job := self.channel.receive()) and job["kind"] == "job":
            self.catch_faults()  # again, since pytest and some imports install their own handlers
            current_task.running = current_task.RunningJob(
                self.place.rank, Path(job["folder"]), job["restarts"], self._await_restart
            )
            yield job

    def catch_faults(self) -> None:
        faulthandler.enable(self.stack_fd, all_threads=True)
        faulthandler.register(processes.STACK_SIGNAL, self.stack_fd, all_threads=True)

    def tell(self, kind: str, /, **fields: Any) -> None:
        if getpid() != self.pid:  # a test's own fork ran on past the test; it must not speak for the rank
            os._exit(0)
        self.channel.send(kind, **fields)

    def report_exception(self, error: BaseException, phase: str) -> None:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_ours(frame.filename)]
        listing = traceback.TracebackException.from_exception(error)
        listing.stack = traceback.StackSummary.from_list(frames)
        message = "".join(traceback.format_exception_only(error)).strip()
        self.tell(
            "failed",
            phase=phase,
            summary=(message if isinstance(error, SyntaxError) else _named(error))[:MAX_MESSAGE_TEXT],
            detail="".join(listing.format())[-MAX_MESSAGE_TEXT:],
            place=f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "",
            callers=" < ".join(frame.name for frame in reversed(frames)),
            is_import_error=isinstance(error, ImportError | SyntaxError),
        )

    def finish(self, outcome: str, **fields: Any) -> None:
        for action in self.before_done:
            action()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        _libc.fflush(None)  # what C code printed would be lost in the kill
        self.tell("done", outcome=outcome, **fields)

    def wait_to_be_ended(self) -> NoReturn:
        while self.channel.receive():
            pass
        os._exit(1)

    def _say_importing(self) -> None:
        if getpid() == self.pid:
            self.channel.send("importing")

    def _await_restart(self) -> NoReturn:
        self.finish("restart")
        self.wait_to_be_ended()


def take_seat(channel: Channel, seat: dict[str, Any], fds: Sequence[int]) -> Seat:
    stack_fd, *listener = fds
    os.environ.update(seat["environment"])
    place = frameworks.Place(**seat["place"], listener=listener[0] if listener else None)
    taken = Seat(channel, place, stack_fd)
    taken.catch_faults()
    processes.adopt_orphans()
    channel.send("hello", pid=getpid())
    loopback.keep_stores_local(place.port if place.framework == "torch" and not place.store_path else None)
    collectives.report_to(channel if seat["record_calls"] else None, place.rank, place.world_size)
    return taken


def is_ours(filename: str) -> bool:
    return filename.startswith((str(Path(__file__).parents[2]) + os.sep, "<frozen runpy"))


def _named(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "<its message cannot be printed>"
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
