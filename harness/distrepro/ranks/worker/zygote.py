"""The zygote's loop: it starts ranks, reports how they end, and kills whatever they leave."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import selectors
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distrepro.ranks.worker import collectives, entry, fork_safety, processes
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.rank import Seat, take_seat

_SWEEP_DELAY = 0.5  # reading /proc after every test would cost more than the test
_FORKS_WORTH_TUNING = 13  # it costs about as much as it saves on this many

Answer = Callable[[Message], dict[str, Any]]


@dataclass
class _Child:
    channel: Channel
    lifeline: int | None
    process: subprocess.Popen[bytes] | None = None


def zygote(channel: Channel, start: Message) -> None:
    """The program of a zygote that imports nothing, and starts only fresh interpreters."""
    serve(channel, start, lambda question: {})


def serve(channel: Channel, start: Message, answer: Answer) -> Seat:
    """Serve the supervisor until it goes. Returns only in a forked rank."""
    processes.survive_closing(start["lifeline"])
    while True:
        request = _Loop(channel, start, answer).run()
        control, lifeline, stdout, stderr, *rest = request["fds"]
        os.setsid()
        processes.die_when_closed(lifeline)
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        channel = Channel.from_fd(control)
        if request["kind"] == "fork":
            fork_safety.after_fork()
            return take_seat(channel, request["seat"], rest)
        sys.path[:0] = request["paths"]
        start = {**start, "paths": request["paths"] + start["paths"]}
        importlib.invalidate_caches()


class _Loop:
    def __init__(self, channel: Channel, start: Message, answer: Answer) -> None:
        self._channel, self._start, self._answer = channel, start, answer
        self._children: dict[int, _Child] = {}
        self._not_strays = processes.children()  # what imports started
        self._forks = 0
        self._sweep_at: float | None = None
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        self._earlier_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._earlier_wakeup = signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        self._selector = selectors.PollSelector()
        self._selector.register(channel, selectors.EVENT_READ)
        self._selector.register(self._wake_read, selectors.EVENT_READ)
        processes.adopt_orphans()

    def run(self) -> Message:
        """Returns in a forked child, with the request that made it."""
        while True:
            while self._channel.inbox:
                request = self._channel.inbox.popleft()
                if self._handle(request):
                    self._leave_to_parent()
                    return request
            for key, _ in self._selector.select(_SWEEP_DELAY if self._sweep_at else None):
                if key.fd == self._wake_read:
                    os.read(key.fd, 4096)
                elif key.data:
                    self._kill(key.data)
                elif not self._channel.read():
                    self._end()
            self._reap()
            if self._sweep_at and time.monotonic() > self._sweep_at:
                self._sweep_at = None
                self._sweep()

    def _handle(self, request: Message) -> bool:
        if request["kind"] == "ask":
            self._channel.send("answer", **self._prepare(request))
            return False
        control, lifeline, *others = request["fds"]
        process = self._spawn(request) if request["kind"] == "spawn" else None
        pid = process.pid if process else self._fork()
        if not pid:
            return True
        self._children[pid] = _Child(Channel.from_fd(control), lifeline, process)
        self._selector.register(lifeline, selectors.EVENT_READ, pid)
        for fd in others:
            os.close(fd)
        return False

    def _prepare(self, question: Message) -> dict[str, Any]:
        earlier = processes.children()
        os.environ.update(question.get("environment", {}))
        for module in question.get("preload", ()):
            with contextlib.suppress(Exception):  # a rank that needs it will say what is wrong
                importlib.import_module(module)
        answer = self._answer(question)
        collectives.install()
        self._not_strays |= processes.children() - earlier
        gc.freeze()  # a collection in a rank would copy every page that it looks at
        return {"unsafe": fork_safety.problem(), **answer}

    def _fork(self) -> int:
        self._forks += 1
        if self._forks % 100 == _FORKS_WORTH_TUNING:  # again now and then, as writes undo it
            processes.make_forks_cheaper()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's and JAX's warnings guess; `fork_safety` has checked
            return os.fork()

    def _spawn(self, request: Message) -> subprocess.Popen[bytes]:
        control, lifeline, stdout, stderr, *rest = request["fds"]
        kept = [control, lifeline, *rest]
        return subprocess.Popen(
            entry.command(sys.executable, self._start["packages"], "rank", kept),
            stdout=stdout,
            stderr=stderr,
            pass_fds=kept,
            start_new_session=True,
            env=request["environment"],
        )

    def _kill(self, pid: int) -> None:
        child = self._children[pid]
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        if child.lifeline is not None:
            self._selector.unregister(child.lifeline)
            os.close(child.lifeline)
            child.lifeline = None

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                self._sweep_at = self._sweep_at or time.monotonic() + _SWEEP_DELAY
                if child := self._children.pop(pid, None):
                    processes.kill_group(pid)
                    code = os.waitstatus_to_exitcode(status)
                    if child.process:
                        child.process.returncode = code
                    # On the rank's own socket, so that it comes after all that the rank said.
                    child.channel.send("exit", code=code)
                    child.channel.close()
                    if child.lifeline is not None:
                        self._selector.unregister(child.lifeline)
                        os.close(child.lifeline)

    def _sweep(self) -> None:
        for pid in processes.children() - self._not_strays - self._children.keys():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)

    def _end(self) -> None:
        for pid in self._children:
            self._kill(pid)
            processes.kill_group(pid)
        self._not_strays.clear()
        self._children.clear()
        deadline = time.monotonic() + 5
        while processes.children() and time.monotonic() < deadline:  # each death hands over its orphans
            self._sweep()
            time.sleep(0.002)
            self._reap()
        processes.kill_group(os.getpid())
        os._exit(0)

    def _leave_to_parent(self) -> None:
        signal.set_wakeup_fd(self._earlier_wakeup)
        signal.signal(signal.SIGCHLD, self._earlier_handler)
        os.close(self._wake_read)
        os.close(self._wake_write)
        for request in self._channel.inbox:
            for fd in request.get("fds", ()):
                os.close(fd)
        self._channel.close()
        for child in self._children.values():
            child.channel.close()
            if child.lifeline is not None:
                os.close(child.lifeline)
