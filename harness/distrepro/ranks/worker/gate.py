"""Lets ranks go from one task to the next without the supervisor, once all have said that it went well.

No rank starts a task before every rank has finished the last, so two tasks' collectives never meet.
"""

import contextlib
import os
import secrets
from collections.abc import Sequence

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.unmocked import Real

__builtins__ = unmocked.BUILTINS

STOP = 0  # any other vote is a checksum of what the rank did
_WORD = 8


def make(parent: str, size: int) -> str:
    folder = os.path.join(parent, f"gate-{secrets.token_hex(8)}")
    os.mkdir(folder)
    for name in (*range(size), "open"):
        os.mkfifo(f"{folder}/{name}")
    return folder


def boundary(folder: str) -> bytes:
    """It parts one task's output from the next one's."""
    return b"\0" + folder.rpartition("/")[2].encode() + b"\0"


def shut(folder: str) -> None:
    """From now on the ranks vote to stop."""
    os.remove(f"{folder}/open")


def release(folder: str, size: int, number: int) -> None:
    """Frees the ranks that wait after this task for a peer that will never come."""
    for rank in range(size):
        with contextlib.suppress(OSError):  # the rank has gone
            pipe = os.open(f"{folder}/{rank}", os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb", buffering=0) as file:
                file.write(_ballot(number, STOP))


class Gate:
    """One rank's. `outputs` are the pipes that the supervisor reads."""

    def __init__(self, folder: str, rank: int, size: int, outputs: Sequence[int]) -> None:
        self.folder = folder
        self._peers = [Real.open(f"{folder}/{number}", os.O_RDWR) for number in range(size)]
        self._own = self._peers.pop(rank)
        self._boundary, self._outputs = boundary(folder), outputs
        self._votes: dict[int, list[int]] = {}  # by task, since a peer may be one ahead

    def is_shut(self) -> bool:
        return not Real.access(f"{self.folder}/open", os.F_OK)

    def cast(self, number: int, vote: int) -> None:
        for peer in self._peers:
            Real.write(peer, _ballot(number, vote))

    def opens(self, number: int, vote: int) -> bool:
        votes = self._votes.pop(number, [])
        while vote != STOP and all(each == vote for each in votes):
            if len(votes) == len(self._peers):
                for output in self._outputs:
                    Real.write(output, self._boundary)
                return True
            ballot = Real.read(self._own, 2 * _WORD)
            about, theirs = int.from_bytes(ballot[:_WORD]), int.from_bytes(ballot[_WORD:])
            (votes if about == number else self._votes.setdefault(about, [])).append(theirs)
        return False

    def close(self) -> None:
        for pipe in (self._own, *self._peers):
            Real.close(pipe)


def _ballot(number: int, vote: int) -> bytes:
    return number.to_bytes(_WORD) + vote.to_bytes(_WORD)
