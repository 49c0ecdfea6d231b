"""When the supervisor stops waiting, on scripted ranks and a clock that the script moves."""

from types import SimpleNamespace

import pytest

from distrepro.ranks.supervisor.supervision import Rules, supervise
from distrepro.ranks.worker.messages import (
    Debugging,
    Done,
    Failed,
    Importing,
    Started,
    TearingDown,
    TimeLimit,
)
from distrepro.world_config import WorldConfig

DONE, FAILED = Done("passed"), Failed("call", "boom")
STARTED = [(0, 0, Started()), (0, 1, Started())]
HANG = "hang: rank 1 did not finish within 2 s"


class ScriptedWorld:
    """Two ranks, which say each (second, rank, message) at its time."""

    def __init__(self, script, stall=0):
        self.config, self.now, self.killed_at = WorldConfig(2), 0.0, {}
        self._script, self._stall = sorted(script, key=lambda entry: entry[0]), stall
        self.handles = [self._handle(rank) for rank in range(2)]

    def _handle(self, rank):
        return SimpleNamespace(
            kill=lambda: self.killed_at.setdefault(rank, self.now), ask_for_stack=lambda: None
        )

    def events(self, seconds):
        self.now += seconds + (self._stall if 1 <= self.now < 2 else 0)
        due = [entry for entry in self._script if entry[0] <= self.now]
        del self._script[: len(due)]
        return [(rank, message) for _, rank, message in due]

    def cause(self, **rules):
        causes = supervise(self, Rules(**{"timeout": 2, **rules}), clock=lambda: self.now).causes
        return causes[0].headline if causes else None


def importing(until):
    return [(step / 4, 1, Importing()) for step in range(1, 4 * until)]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([(1.9, 1, DONE)], None),
        ([(2.2, 1, DONE)], HANG),
        ([*importing(30), (31, 1, DONE)], None),
        ([*importing(30), (33, 1, DONE)], HANG),
        ([(1, 1, Debugging(True)), (100, 1, Debugging(False)), (100.5, 1, DONE)], None),
        ([(1, 1, Debugging(True)), (100, 1, Debugging(False)), (102, 1, DONE)], HANG),
        ([(0, 1, TimeLimit(1)), (1.5, 1, DONE)], "hang: rank 1 did not finish within 1 s"),
        ([(0, 1, TimeLimit(9)), (2.2, 1, DONE)], HANG),
    ],
    ids=[
        "slow",
        "too slow",
        "long imports",
        "too slow after imports",
        "debugger",
        "too slow after the debugger",
        "a shorter limit",
        "a longer limit",
    ],
)
def test_the_time_limit(script, cause):
    assert ScriptedWorld([*STARTED, (0, 0, DONE), *script]).cause() == cause


@pytest.mark.parametrize(("start", "cause"), [(590, None), (610, "hang: rank 1 did not start within 600 s")])
def test_start_up_has_a_limit_of_its_own(start, cause):
    script = [(0, 0, Started()), (0, 0, DONE), (start, 1, Started()), (start + 1, 1, DONE)]
    assert ScriptedWorld(script).cause() == cause


def test_time_in_which_the_supervisor_was_stopped_does_not_count():
    assert ScriptedWorld([*STARTED, (0, 0, DONE), (1001.3, 1, DONE)], stall=1000).cause() is None


def test_after_a_failure_a_busy_peer_is_killed_soon():
    world = ScriptedWorld([*STARTED, (1, 1, FAILED), (1, 1, DONE)])
    assert world.cause(release_peers=True) == "rank 1 failed: boom"
    assert world.killed_at == pytest.approx({1: 1, 0: 1.4}, abs=0.11)


@pytest.mark.parametrize(("teardown_ends", "waited_until"), [(8, 8), (1000, 11.4)])
def test_after_a_failure_a_teardown_gets_ten_seconds(teardown_ends, waited_until):
    world = ScriptedWorld(
        [*STARTED, (1, 1, FAILED), (1, 1, DONE), (1.2, 0, TearingDown()), (teardown_ends, 0, DONE)]
    )
    assert world.cause() == "rank 1 failed: boom"
    assert (world.now, 0 in world.killed_at) == (pytest.approx(waited_until, abs=0.2), False)


def test_a_rank_that_lost_its_peer_waits_for_the_cause():
    lost = Failed("call", "RuntimeError: [gloo] Connection closed by peer", line="elsewhere")
    assert ScriptedWorld([*STARTED, (1, 0, lost), (4, 1, FAILED)]).cause() == "rank 1 failed: boom"
