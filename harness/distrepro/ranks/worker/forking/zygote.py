"""The zygote's loop: it starts ranks, reports how they end, and kills whatever they leave."""

import contextlib
import gc
import importlib
import os
import pkgutil
import selectors
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distrepro.ranks.worker import entry, processes
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.forking import fork_safety, garbage, inheritance, rank_variables
from distrepro.ranks.worker.messages import Answer, Ask, Exited, Fork, Nest, Spawn
from distrepro.ranks.worker.rank import RankProcess
from distrepro.ranks.worker.watching import collectives

_SWEEP_DELAY = 0.5  # reading /proc after every test would cost more than the test
_FORKS_WORTH_TUNING = 13  # it costs about as much as it saves on this many

Reply = Callable[[Any], Message]  # a program's reply to a question of its own


@dataclass
class _Child:
    channel: Channel
    lifeline: int | None
    process: subprocess.Popen[bytes] | None = None


def run_zygote(channel: Channel, lifeline: int) -> None:
    """The program of a bare zygote, which imports nothing and starts only fresh interpreters."""
    serve(channel, lifeline)


def serve(channel: Channel, lifeline: int, reply: Reply | None = None) -> RankProcess:
    """Serve the supervisor until it goes. Returns only in a forked rank."""
    processes.survive_closing(lifeline)
    while True:
        request = _Loop(channel, reply).run()
        control, lifeline, stdout, stderr, *rest = request.fds
        os.setsid()
        processes.die_when_closed(lifeline)
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        channel = Channel.from_fd(control)
        inheritance.reopen_files()
        if isinstance(request, Fork):
            fork_safety.stop_watching()
            garbage.collect_as_usual()
            inheritance.restore_generators()
            return RankProcess(channel, request.config, rest)
        sys.path[:0] = request.paths
        rank_variables.change(request.environment)
        importlib.invalidate_caches()


def import_if_possible(modules: Sequence[str]) -> None:
    for module in modules:
        with contextlib.suppress(Exception):  # a rank that needs it will say what is wrong
            if module not in sys.modules:
                importlib.import_module(module)


class _Loop:
    def __init__(self, channel: Channel, reply: Reply | None) -> None:
        self._channel, self._reply = channel, reply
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

    def run(self) -> Fork | Nest:
        """Returns in a forked child, with the request that made it."""
        while True:
            for request in self._channel.messages():
                if request.dispatch(self) and isinstance(request, Fork | Nest):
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

    def on_ask(self, ask: Ask) -> None:
        earlier = processes.children()
        import_if_possible(ask.preload)
        shadowed = any(module.name in sys.modules for module in pkgutil.iter_modules(ask.shadowed_by))
        reply = ask.question and self._reply and self._reply(ask.question)
        collectives.install()
        self._not_strays |= processes.children() - earlier
        inheritance.take_stock()
        gc.freeze()  # a collection in a rank would copy every page that it looks at
        self._channel.send(Answer(fork_safety.problem(), rank_variables.readers, shadowed, reply))

    def on_fork(self, request: Fork | Nest) -> bool:
        """True in the child."""
        self._forks += 1
        if self._forks % 100 == _FORKS_WORTH_TUNING:  # again now and then, as writes undo it
            processes.make_forks_cheaper()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's and JAX's warnings guess; `fork_safety` has checked
            pid = os.fork()
        if pid:
            self._watch(pid, request.fds)
        return not pid

    on_nest = on_fork

    def on_spawn(self, request: Spawn) -> None:
        control, lifeline, stdout, stderr, *rest = request.fds
        kept = [control, lifeline, *rest]
        process = subprocess.Popen(
            entry.command(sys.executable, request.packages, kept),
            stdout=stdout,
            stderr=stderr,
            pass_fds=kept,
            start_new_session=True,
            env=request.environment,
        )
        self._watch(process.pid, request.fds, process)

    def _watch(self, pid: int, fds: Sequence[int], process: subprocess.Popen[bytes] | None = None) -> None:
        control, lifeline, *others = fds
        self._children[pid] = _Child(Channel.from_fd(control), lifeline, process)
        self._selector.register(lifeline, selectors.EVENT_READ, pid)
        for fd in others:
            os.close(fd)

    def _close_lifeline(self, child: _Child) -> None:
        if child.lifeline is not None:
            self._selector.unregister(child.lifeline)
            os.close(child.lifeline)
            child.lifeline = None

    def _kill(self, pid: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        self._close_lifeline(self._children[pid])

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
                    child.channel.send(Exited(code))
                    child.channel.close()
                    self._close_lifeline(child)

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
        self._channel.close()
        for child in self._children.values():
            child.channel.close()
            self._close_lifeline(child)
