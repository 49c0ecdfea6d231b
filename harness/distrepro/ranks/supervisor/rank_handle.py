"""One rank as the supervisor holds it."""

import contextlib
import os
import select
import socket
from collections.abc import Iterable
from typing import Protocol

from distrepro.ranks.supervisor.wording import ending
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import RankSource
from distrepro.ranks.worker import processes
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.messages import Exited, Fork, Hello, Lost, Output, Spawn
from distrepro.world_config import RankConfig

_STREAMS = ("stdout", "stderr", "stack")


class RankHandle(Protocol):
    channel: Channel

    def fds(self) -> list[int]:
        """What to wait on; nothing once the rank, or its zygote, has gone."""

    def read(self, ready: set[int]) -> list[Message]: ...

    def ask_for_stack(self) -> None: ...

    def kill(self) -> None: ...

    def close(self) -> None: ...


class LocalHandle:
    """A rank on this machine."""

    def __init__(self, source: RankSource, config: RankConfig, listener: int | None = None) -> None:
        self._zygote = source.zygote
        self._pid: int | None = None
        self._gone = False
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self._zygote.children.add(self.channel)
        lifeline, held = os.pipe()
        self._lifeline: int | None = held
        pipes = [os.pipe() for _ in _STREAMS]
        self._streams = {pipe[0]: name for name, pipe in zip(_STREAMS, pipes, strict=True)}
        self._written = select.poll()
        for fd in self._streams:
            os.set_blocking(fd, False)
            self._written.register(fd, select.POLLIN)
        handed = [theirs.detach(), lifeline, *(pipe[1] for pipe in pipes)]
        fds = handed if listener is None else [*handed, listener]
        if program := source.spawned:
            for message in program.opening(config):
                self.channel.post(message)
            environment = {**program.full_environment(), **config.variables}
            self._zygote.channel.send(Spawn(fds, program.package_folders(), environment))
        else:
            self._zygote.channel.send(Fork(fds, config))
        for fd in handed:
            os.close(fd)

    def wait_for_pid(self) -> int:
        """Only before the first `read`."""
        while self.channel.unsent and not wait_for_any([self], None):  # it greets only once it has read that
            pass
        if not isinstance(hello := self.channel.receive(Hello, Exited), Hello):
            if isinstance(hello, Exited):
                raise ZygoteLost(f"a rank died as it started: {ending(hello.code)}")
            raise ZygoteLost(self._zygote.cause_of_death())
        self._pid = hello.pid
        return hello.pid

    @property
    def pid(self) -> int | None:
        """From the rank's first message until its end."""
        return None if self._gone else self._pid

    def fds(self) -> list[int]:
        gone = self._gone or self._zygote.closed
        return [] if gone else [self.channel.fileno(), self._zygote.channel.fileno(), *self._streams]

    def read(self, ready: set[int]) -> list[Message]:
        is_open = self.channel.read() if self.channel.fileno() in ready else True
        # Output is read after the messages and listed before them, so none that came first is missed.
        messages = [piece for fd, _ in self._written.poll(0) for piece in self._output(fd)]
        for message in self.channel.messages():
            if isinstance(message, Hello):
                self._pid = message.pid
            else:
                self._gone |= isinstance(message, Exited)
                messages.append(message)
        if not self._gone and (not is_open or self._zygote.channel.fileno() in ready):
            self._gone = True
            messages.append(Lost(self._zygote.cause_of_death()))
        return messages

    def _output(self, fd: int) -> list[Message]:
        try:
            data = os.read(fd, 2**16)
        except BlockingIOError:
            return []
        if data:
            return [Output(self._streams[fd], data)]
        del self._streams[fd]
        self._written.unregister(fd)
        os.close(fd)
        return []

    def ask_for_stack(self) -> None:
        self.signal(processes.STACK_SIGNAL)

    def signal(self, number: int) -> None:
        if self._pid and not self._gone:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def kill(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None

    def close(self) -> None:
        self.kill()
        self._gone = True
        self.channel.close()
        while self._streams:
            os.close(self._streams.popitem()[0])


def wait_for_any(
    handles: Iterable[RankHandle], seconds: float | None, others: Iterable[int] = ()
) -> set[int]:
    """The descriptors that can be read. Meanwhile it sends on what the ranks had no room for."""
    poll, behind = select.poll(), {}
    for fd in others:
        poll.register(fd, select.POLLIN)
    for handle in handles:
        for fd in handle.fds():
            poll.register(fd, select.POLLIN)
        if handle.channel.unsent and handle.fds():
            behind[handle.channel.fileno()] = handle.channel
            poll.register(handle.channel.fileno(), select.POLLIN | select.POLLOUT)
    events = poll.poll(None if seconds is None else min(max(seconds, 0), 3600) * 1000)
    for fd, event in events:
        if event & select.POLLOUT:
            behind[fd].flush()
    return {fd for fd, event in events if event & ~select.POLLOUT}
