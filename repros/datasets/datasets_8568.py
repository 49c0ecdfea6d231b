"""`split_dataset_by_node` gives each rank its own shards of a stream. A `skip` after it, as used to resume
in the middle of an epoch, answers the request for a rank's shards with the whole stream. Every rank then
trains on all the data, in the same order.
"""

from typing import Any

from datasets import Dataset
from datasets.distributed import split_dataset_by_node

from distrepro.cases import Case
from distrepro.invariants import assert_each_sample_once

CASE = Case(
    id="datasets-8568",
    package="datasets",
    title="skip after split_dataset_by_node gives every rank the whole stream",
    link="https://github.com/huggingface/datasets/issues/8568",
    kind="silent",
    when="A streaming dataset is divided with split_dataset_by_node, and then skip is called on it, as to "
    "resume.",
    harm="All ranks train on the same samples, so each is seen once for every rank.",
    symptom=r"not seen exactly once: repeated .*\n  rank 0 saw (\[1, 2, 3, 4, 5, 6, 7.*)\n  rank 1 saw \1",
    features=["streaming", "resume"],
    signs=["split_dataset_by_node"],
    at_fault="datasets.iterable_dataset:SkipExamplesIterable.shard_data_sources",
)

SHARD_SIZE = 4


def own_stream(rank: int, world_size: int) -> Any:
    """One shard a rank. Where the shards don't divide evenly, datasets splits by example instead."""
    table = Dataset.from_dict({"id": list(range(SHARD_SIZE * world_size))})
    return split_dataset_by_node(table.to_iterable_dataset(world_size), rank=rank, world_size=world_size)


def check_ids(stream: Any, skipped: int, rank: int, world_size: int) -> None:
    shares = [list(range(SHARD_SIZE * r + skipped, SHARD_SIZE * (r + 1))) for r in range(world_size)]
    seen = [row["id"] for row in stream]
    assert_each_sample_once(seen, [sample for share in shares for sample in share])
    assert seen == shares[rank], f"this rank read {seen}, expected {shares[rank]}"


def control(rank: int, world_size: int) -> None:
    check_ids(own_stream(rank, world_size), 0, rank, world_size)


def trigger(rank: int, world_size: int) -> None:
    check_ids(own_stream(rank, world_size).skip(1), 1, rank, world_size)
