"""Messages between processes: one JSON object a line, with file descriptors where the socket is local."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._sending = threading.RLock()
        self._partial = bytearray()
        self._fds: deque[int] = deque()
        self.inbox: deque[Message] = deque()

    @classmethod
    def from_fd(cls, fd: int) -> Channel:
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, kind: str, /, fds: Sequence[int] = (), **fields: Any) -> None:
        """Sending to a process that has gone is no error: its end shows when reading."""
        message = {**fields, "kind": kind, **({"fds": len(fds)} if fds else {})}
        # The leading newline ends a line that a killed writer left open.
        line = f"\n{json.dumps(message, default=str, skipkeys=True)}\n".encode()
        with self._sending, contextlib.suppress(ConnectionError):
            sent = socket.send_fds(self._socket, [line], fds) if fds else 0
            self._socket.sendall(line[sent:])

    def read(self) -> bool:
        """Wait for data and put its messages in the inbox. False at the end of the stream."""
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, 2**16, 16)
        except ConnectionError:
            return False
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds += fds
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            for line in filter(None, lines):
                with contextlib.suppress(ValueError):
                    message = json.loads(line)
                    if "fds" in message:
                        message["fds"] = [self._fds.popleft() for _ in range(message["fds"])]
                    self.inbox.append(message)
        return bool(data)

    def receive(self) -> Message | None:
        while not self.inbox:
            if not self.read():
                return None
        return self.inbox.popleft()

    def hang_up(self) -> None:
        """Unlike `close`, this wakes a thread that is reading."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
        self._socket.close()
