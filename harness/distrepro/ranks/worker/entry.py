"""What a fresh interpreter does first."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Sequence

from distrepro.ranks.worker import processes, rank
from distrepro.ranks.worker.channel import Channel


def command(python: str, packages: dict[str, str], role: str, fds: Sequence[int]) -> list[str]:
    # -u: output written before a crash is kept. -P: the script's folder stays off sys.path.
    script = os.path.join(os.path.dirname(__file__), "boot.py")
    return [python, "-u", "-P", script, json.dumps(packages), role, *map(str, fds)]


def main(role: str, fds: list[int]) -> None:
    """Hands over to the program's `zygote(channel, start)` or `rank(seat, start)`."""
    for fd in fds:
        os.set_inheritable(fd, False)
    channel = Channel.from_fd(fds[0])
    processes.die_when_closed(fds[1])
    start = channel.receive()
    if start is None:
        return
    sys.path[:0] = start["paths"]
    start["packages"] = json.loads(sys.argv[1])
    if role == "rank":
        seat = rank.take_seat(channel, start["seat"], fds[2:])
        importlib.import_module(start["program"]).rank(seat, start)
    else:
        start["lifeline"] = fds[1]
        importlib.import_module(start["program"]).zygote(channel, start)
