"""A rank's output, kept within a limit."""

from distrepro.ranks.limits import MAX_KEPT_OUTPUT
from distrepro.ranks.worker import unmocked

__builtins__ = unmocked.BUILTINS  # ranks use it too

_HALF = MAX_KEPT_OUTPUT // 2


class KeptOutput:
    """The start and the end of a stream."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        room = _HALF - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_HALF]

    def text(self) -> str:
        dropped = self.size - len(self._head) - len(self._tail)
        note = f"\n[{dropped:,} bytes left out: kept output is capped at {MAX_KEPT_OUTPUT // 1024} KiB]\n"
        return (self._head + (note.encode() if dropped else b"") + self._tail).decode(errors="replace")

    def last_lines(self, count: int = 15) -> list[str]:
        return self.text()[-4000:].strip().splitlines()[-count:]
