"""A `StatefulDataLoader` that loads the state of a finished epoch drops the restored iterator, and makes
another for the next epoch. But the batch sampler applies its restored position only when it is first read.
So it is the new iterator that skips a whole epoch's samples, and it has none left.
"""

from itertools import islice
from typing import Any

from distrepro.cases import Case

CASE = Case(
    id="torchdata-1437",
    package="torchdata",
    title="A loader restored at the end of an epoch yields an empty epoch",
    link="https://github.com/meta-pytorch/data/issues/1437",
    kind="silent",
    when="A StatefulDataLoader over a map-style dataset resumes from a checkpoint that was saved after an "
    "epoch's loop.",
    harm="The first epoch after the resume trains on nothing.",
    symptom=r"the epoch after the resume is empty",
    component=["torchdata.stateful_dataloader:StatefulDataLoader"],
    variants={"shuffle": [False, True]},
    features=["stateful-loader", "resume"],
    signs=["StatefulDataLoader", "use_stateful_dataloader"],
    at_fault="torchdata.stateful_dataloader.sampler:BatchSampler.__iter__",
)

BATCHES, BATCH_SIZE = 4, 2


def resume_after(steps: int | None, loader_type: Any, samples: list[int], shuffle: bool) -> list[list[int]]:
    """The samples before the state was taken, and those after it was loaded. None means the whole loop."""
    first, second = (loader_type(samples, batch_size=BATCH_SIZE, shuffle=shuffle) for _ in range(2))
    before = [sample for batch in islice(first, steps) for sample in batch.tolist()]
    second.load_state_dict(first.state_dict())
    return [before, [sample for batch in second for sample in batch.tolist()]]


def shard_of(rank: int, world_size: int) -> list[int]:
    return list(range(rank, BATCHES * BATCH_SIZE * world_size, world_size))


def control(rank: int, world_size: int, component: Any, shuffle: bool) -> None:
    samples = shard_of(rank, world_size)
    before, after = resume_after(BATCHES - 1, component, samples, shuffle)
    assert sorted(before + after) == samples, f"the epoch gave {before} and then {after}, of {samples}"


def trigger(rank: int, world_size: int, component: Any, shuffle: bool) -> None:
    samples = shard_of(rank, world_size)
    before, after = resume_after(None, component, samples, shuffle)
    assert sorted(before) == samples, f"the first epoch gave {before}, of {samples}"
    assert after, f"the epoch after the resume is empty, and should have {samples}"
    assert sorted(after) == samples, f"the epoch after the resume gave {after}, of {samples}"
