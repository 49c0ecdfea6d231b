"""Whether a run goes on from its checkpoint as it would have."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrepro.invariants.exchange import gather, raise_differences
from distrepro.invariants.reading import Reading
from distrepro.invariants.replicas import differences_from_first
from distrepro.invariants.values import Snapshot, snapshot_difference
from distrepro.ranks.worker.current_task import next_restart


def assert_resume_matches(
    uninterrupted: Callable[[Path], Any],
    resumed: Callable[[Path], Any],
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    world_size: int | None = None,
    group: Any = None,
) -> None:
    """A run resumed in new processes goes on as the run that saved the checkpoint did.

    `uninterrupted(folder)` saves a checkpoint on its way and returns what came after it. Then all ranks
    are killed, and the test starts again on new ones, where `resumed(folder)` must return the same.
    With another `world_size`, all the old ranks return one value, and each new rank is compared with that.
    """
    __tracebackhide__ = True
    restart = next_restart()
    checkpoint = restart.folder / "checkpoint"
    for_this_rank = restart.folder / f"expected-{restart.rank}.pickle"
    for_all_ranks = restart.folder / "expected.pickle"
    if restart.stage == "before":
        checkpoint.mkdir(parents=True, exist_ok=True)
        reading = Reading(uninterrupted(checkpoint))
        reading.require_values("the uninterrupted run's result", None)
        expected = reading.snapshot
        if world_size in (None, restart.world_size):
            for_this_rank.write_bytes(pickle.dumps(expected))
        else:
            _require_one_value(expected, rtol, atol)
            if restart.rank == 0:
                for_all_ranks.write_bytes(pickle.dumps(expected))
        restart.now(world_size)
    elif restart.stage == "after":
        got = Reading(resumed(checkpoint)).snapshot
        record = for_this_rank if for_this_rank.exists() else for_all_ranks
        difference = snapshot_difference(got, pickle.loads(record.read_bytes()), rtol, atol)
        raise_differences("the resumed run differs from the uninterrupted one", gather(difference, group))


def _require_one_value(own: Snapshot, rtol: float, atol: float) -> None:
    for rank, difference in differences_from_first(own, rtol, atol, None)[1].items():
        if difference:
            raise ValueError(
                "to resume on another number of ranks, the uninterrupted run must return the same on all, "
                f"such as the full weights. Rank {rank} differs from rank 0: {difference}"
            )
