import contextlib
import socket
from types import SimpleNamespace

import pytest

from distrepro.frameworks import WorldConfig
from distrepro.ranks.supervisor import convoy
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.messages import Done, Started, TearingDown


@pytest.mark.parametrize(("short_tasks", "expected_naps"), [(0, 1), (3, 4), (100, convoy._MOST_NAPS)])
def test_napping_ends_once_a_rank_is_in_a_long_task(monkeypatch, tmp_path, short_tasks, expected_naps):
    ours, theirs = map(Channel, socket.socketpair())
    handle = SimpleNamespace(channel=ours, fds=lambda: [ours.fileno()], read=lambda _: list(ours.messages()))
    naps = []

    def nap(seconds):
        naps.append(seconds)
        for message in [Done("passed"), Started()] if len(naps) <= short_tasks else [TearingDown()]:
            theirs.send(message)

    monkeypatch.setattr(convoy, "time", SimpleNamespace(sleep=nap))
    with contextlib.closing(ours), contextlib.closing(theirs):
        world = World(WorldConfig(1), [handle], contextlib.ExitStack(), print)
        convoy.Convoy(world, str(tmp_path)).advance()
    assert len(naps) == expected_naps
