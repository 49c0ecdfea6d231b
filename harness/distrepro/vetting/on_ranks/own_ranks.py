"""Lets the processes that a script starts be our ranks.

Rank 0's process runs the script, once. The others only offer their channels, and a child of the script
takes the one of its rank as it makes the group. Children that would be spawned are forked, so that they
keep the redirection and the observers.
"""

import itertools
import multiprocessing.process
import multiprocessing.util
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.rank import RankProcess
from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.notes import StartsOwnRanks
from distrepro.vetting.on_ranks.state import RankState


def offer_seat(state: RankState) -> NoReturn:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(state, state.rank))
        listener.listen()
        fds = [state.process.channel.fileno(), 1, 2, state.process.stack_fd]
        socket.send_fds(listener.accept()[0], [b"."], fds)
    while True:
        signal.pause()


def take_seat(state: RankState, rank: int, world_size: int, is_expected: bool) -> None:
    """In a child of the script. Unless the run was made for that, the supervisor starts another."""
    if not is_expected or world_size != state.process.config.world_size:
        state.process.channel.send(StartsOwnRanks(world_size))
        while True:
            signal.pause()
    channel, stack = state.process.channel, state.process.stack_fd
    if rank:
        with socket.socket(socket.AF_UNIX) as connection:
            while connection.connect_ex(_address(state, rank)):
                time.sleep(0.01)
            control, stdout, stderr, stack = socket.recv_fds(connection, 1, 4)[1]
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        channel = Channel.from_fd(control)
    config = replace(state.process.config, rank=rank, local_rank=rank, variables={})
    state.process, state.pid = RankProcess(channel, config, [stack]), os.getpid()


def _address(state: RankState, rank: int) -> str:
    return os.path.join(state.folder, f"seat-{rank}")


def follow_children(state: RankState, seed: Callable[[int], None]) -> None:
    """`seed` gives a child the new random state that a fresh interpreter would have."""
    numbers = itertools.count(1)

    def fork_instead(spawn: Any, path: str, words: Sequence[str], fds: Sequence[int]) -> Any:
        if "--multiprocessing-fork" not in words:
            return spawn(path, words, fds)
        number = next(numbers)
        if child := os.fork():
            return child
        try:
            seed(number)
            sys.modules["__main__"] = ModuleType("__main__")  # so that the script is imported again
            sys.argv = ["-c", "--multiprocessing-fork"]
            exec(words[words.index("-c") + 1], {})
        except SystemExit as request:
            os._exit(request.code if isinstance(request.code, int) else 1)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def bootstrap(start: Any, child: Any, *arguments: Any, **keywords: Any) -> Any:
        wrap(child, "run", run_and_report)
        return start(child, *arguments, **keywords)

    def run_and_report(run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException as error:
            if not state.is_rank:
                raise
            if not isinstance(error, SystemExit):
                state.fail(error)
            if error.code not in (None, 0):
                state.fail(error.__context__ or error)  # torch's `spawn` turns an error into an exit
        if state.is_rank:
            state.end(is_whole=True)

    wrap(multiprocessing.util, "spawnv_passfds", fork_instead)
    wrap(multiprocessing.process.BaseProcess, "_bootstrap", bootstrap)
