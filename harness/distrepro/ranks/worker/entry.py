"""What a fresh interpreter does first."""

import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence

from distrepro.ranks.worker import processes
from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.forking import garbage
from distrepro.ranks.worker.messages import Start
from distrepro.ranks.worker.rank import RankProcess


def command(python: str, packages: Mapping[str, str], fds: Sequence[int]) -> list[str]:
    # -u: output written before a crash is kept. -P: the script's folder stays off sys.path.
    script = os.path.join(os.path.dirname(__file__), "boot.py")
    return [python, "-u", "-P", script, json.dumps(packages), *map(str, fds)]


def main(fds: list[int]) -> None:
    """Hands over to the program's `run_zygote(channel, lifeline)` or `run_rank(process)`."""
    for fd in fds:
        os.set_inheritable(fd, False)
    channel = Channel.from_fd(fds[0])
    processes.die_when_closed(fds[1])
    if not (start := channel.receive(Start)):
        return
    sys.path[:0] = start.paths
    if start.config:
        process = RankProcess(channel, start.config, fds[2:])
        importlib.import_module(start.module).run_rank(process)
    else:
        garbage.collect_rarely()
        importlib.import_module(start.module).run_zygote(channel, fds[1])
