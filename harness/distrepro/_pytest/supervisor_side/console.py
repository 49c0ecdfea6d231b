"""The terminal's link to the ranks: their output under -s, and a debugger's prompt."""

import sys
import time
from collections import defaultdict
from typing import Self

import pytest

from distrepro._pytest.messages import TypedLine, WantsLine
from distrepro.ranks.supervisor.output import KeptOutput
from distrepro.ranks.supervisor.supervision import Watcher
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Output

_LONGEST_LINE = 2**16
_SAME_RANK_SECONDS = 1.0  # the prompt stays with a rank that asks again this soon


class Console(Watcher):
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_live = config.getoption("capture") in ("no", "tee-sys")
        self._partial: dict[tuple[int, str], bytes] = defaultdict(bytes)
        self._unshown: dict[int, KeptOutput] = defaultdict(KeptOutput)
        self._asking: list[int] = []
        self._answered = (-1, 0.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for (rank, stream), rest in self._partial.items():
            if rest:
                _write(stream, _labelled(rank, rest.decode(errors="replace")) + "\n")

    def see(self, world: World, rank: int, message: Message) -> None:
        if isinstance(message, WantsLine):
            self._asking.append(rank)
        elif not isinstance(message, Output) or message.stream == "stack":
            return
        elif self._is_live:
            self._echo(rank, message.stream, message.data)
        else:
            self._unshown[rank].add(message.data)

    def _echo(self, rank: int, stream: str, data: bytes) -> None:
        whole, newline, rest = (self._partial[rank, stream] + data).rpartition(b"\n")
        if len(rest) > _LONGEST_LINE:
            whole, newline, rest = whole + newline + rest, b"\n", b""
        self._partial[rank, stream] = rest
        if newline:
            _write(stream, _labelled(rank, whole.decode(errors="replace")) + "\n")

    def idle(self, world: World) -> None:
        last, when = self._answered
        if last in self._asking:
            self._prompt(world, last)
        elif self._asking and time.monotonic() - when > _SAME_RANK_SECONDS:
            self._prompt(world, self._asking[0])

    def _prompt(self, world: World, rank: int) -> None:
        self._asking.remove(rank)
        text = self._unshown.pop(rank, KeptOutput()).text()
        text += self._partial.pop((rank, "stdout"), b"").decode(errors="replace")
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.suspend_global_capture(in_=True)
        try:
            _write("stdout", ("" if rank == self._answered[0] else "\n") + _labelled(rank, text))
            line = sys.stdin.readline()
        except OSError:
            line = ""
        finally:
            if capture:  # back to how it is between tests: only the input captured
                capture.resume_global_capture()
                capture.suspend_global_capture()
        world.handles[rank].channel.post(TypedLine(line))
        self._answered = (rank, time.monotonic())


def _labelled(rank: int, text: str) -> str:
    label = f"[rank {rank}] "
    return label + text.replace("\n", f"\n{label}")


def _write(stream: str, text: str) -> None:
    file = sys.stdout if stream == "stdout" else sys.stderr
    encoding = file.encoding or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))
    file.flush()
