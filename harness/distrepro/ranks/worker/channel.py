"""Typed messages between processes: a line of JSON each, with file descriptors where the socket is local."""

import array
import os
import re
import select
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from distrepro.ranks.limits import START_TIMEOUT
from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.unmocked import Real
from distrepro.world_config import RankConfig

__builtins__ = unmocked.BUILTINS

# macOS can lose a descriptor that is closed before it is received, and ignores MSG_DONTWAIT in a send.
_HAS_BSD_SOCKETS = sys.platform != "linux"
_SURE_TO_FIT = 1024  # bytes; such a socket counts as writable once it has room for 2048
_ROOM_FOR_FDS = socket.CMSG_LEN(32 * array.array("i").itemsize)
_KIND = "#kind"
_KINDS: dict[str, type] = {repr(RankConfig): RankConfig}  # the only classes that a channel will build


class UnknownMessage(Exception):
    """Dropping it could turn a failure into a pass."""


@dataclass_transform(frozen_default=True)
class Message:
    """A subclass is a dataclass. Its fields are JSON values, messages, or descriptors in `fds`.

    It is frozen for mypy alone and shares the methods below, since each process compiles generated ones anew.
    """

    handlers: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        _KINDS[repr(cls)] = dataclass(repr=False, eq=False)(cls)
        cls.handlers = ("on" + re.sub("(?=[A-Z])", "_", cls.__name__).lower(), *cls.handlers)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def dispatch(self, receiver: object, *arguments: object) -> Any:
        """Call the receiver's `on_time_limit` for a `TimeLimit`, or else its handler for a base class."""
        for name in self.handlers:
            if handler := getattr(receiver, name, None):
                return handler(self, *arguments)
        raise UnknownMessage(f"{type(receiver).__name__} has no handler for {type(self).__name__}")


Expected = TypeVar("Expected", bound=Message)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = Real.socket(fileno=connection.detach())
        self._sending = threading.RLock()
        self._partial = bytearray()
        self._fds: deque[int] = deque()
        self.unsent = bytearray()
        # Typed only when taken, since a message may tell us what to import.
        self.unread: deque[Any] = deque()

    @classmethod
    def from_fd(cls, fd: int) -> Self:
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        """Sending to a process that has gone is no error: its end shows when reading.

        The message's descriptors may be closed as soon as this returns.
        """
        line = _encoded(message)
        try:
            with self._sending:
                if not hasattr(message, "fds"):
                    self._socket.sendall(line)
                elif _HAS_BSD_SOCKETS:
                    self._send_against_receipt(line, message.fds)
                else:
                    self._send_with_fds(line, message.fds)
        except ConnectionError:
            pass

    def _send_with_fds(self, line: bytes, fds: Sequence[int]) -> None:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
        if rest := line[self._socket.sendmsg([line], [rights]) :]:
            self._socket.sendall(rest)

    def _send_against_receipt(self, line: bytes, fds: Sequence[int]) -> None:
        """A pipe goes with them, and the receiver writes to it once it has them all."""
        receipt, theirs = os.pipe()
        try:
            self._send_with_fds(line, [*fds, theirs])
            poll = select.poll()
            poll.register(receipt, select.POLLIN)
            poll.register(self._socket, select.POLLHUP)
            poll.poll(START_TIMEOUT * 1000)  # a receiver that is stuck is reported by whoever waits for it
        finally:
            os.close(receipt)
            os.close(theirs)

    def post(self, message: Message) -> None:
        """Sends without waiting for a reader, which may be waiting for us. `flush` sends what is `unsent`."""
        self.unsent += _encoded(message)
        self.flush()

    def flush(self) -> None:
        try:
            if _HAS_BSD_SOCKETS:
                self._send_what_fits()
            else:
                del self.unsent[: self._socket.send(self.unsent, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()

    def _send_what_fits(self) -> None:
        """The socket stays a blocking one, since another thread may be reading it."""
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        while self.unsent and poll.poll(0):
            del self.unsent[: self._socket.send(self.unsent[:_SURE_TO_FIT])]

    def read(self) -> bool:
        """Wait for data, and keep its messages for `messages`. False at the end of the stream."""
        try:
            data, rights, _, _ = self._socket.recvmsg(2**16, _ROOM_FOR_FDS)
        except ConnectionError:
            return False
        fds = [fd for _, _, packed in rights for fd in memoryview(packed).cast("i")]
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds += fds
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            for line in filter(None, lines):
                with Real.suppress(ValueError):  # its writer was killed, which is reported
                    self.unread.append(_DECODER.decode(line.decode()))
        return bool(data)

    def messages(self) -> Iterator[Message]:
        """Those that have been read, without waiting for more."""
        while self.unread:
            yield self._decoded(self.unread.popleft())

    def receive(self, *expected: type[Expected]) -> Expected | None:
        """Wait for the next message. None at the end of the stream."""
        while not self.unread:
            if not self.read():
                return None
        if not isinstance(message := next(self.messages()), expected):
            raise UnknownMessage(f"{type(message).__name__} came in place of {expected[0].__name__}")
        return message

    def _decoded(self, data: Any) -> Any:
        try:
            kind = _KINDS[data[_KIND]]
            fields = {name: value for name, value in data.items() if name != _KIND}
            for name, value in fields.items():
                if name == "fds":
                    fields[name] = [self._fds.popleft() for _ in value]
                    if _HAS_BSD_SOCKETS:
                        _give_receipt(self._fds.popleft())
                elif isinstance(value, dict) and _KIND in value:
                    fields[name] = self._decoded(value)
            return kind(**fields)
        except (LookupError, TypeError) as error:
            raise UnknownMessage(f"not a message that this process knows: {ascii(data)[:200]}") from error

    def hang_up(self) -> None:
        """Unlike `close`, this wakes a thread that is reading."""
        with Real.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
        self.unsent.clear()
        self._socket.close()


def _give_receipt(pipe: int) -> None:
    with Real.suppress(BrokenPipeError):  # the sender has stopped waiting
        os.write(pipe, b"\0")
    os.close(pipe)


def _as_json(value: object) -> object:
    kind = repr(type(value))
    return {_KIND: kind, **vars(value)} if kind in _KINDS else str(value)


_ENCODER = Real.JSONEncoder(default=_as_json, skipkeys=True)
_DECODER = Real.JSONDecoder()


def _encoded(message: Message) -> bytes:
    """The leading newline ends a line that a killed writer left open."""
    return f"\n{_ENCODER.encode(_as_json(message))}\n".encode()
