"""`DataLoader` takes the length of a rank's part to be the sampler's length over the number of ranks, rounded
down. The records that are left over are never read, whatever `drop_remainder` says.
"""

from typing import Any

import grain.python as grain
import torch

from distrepro.cases import Case

CASE = Case(
    id="grain-shard-remainder",
    package="grain",
    title="A sharded DataLoader drops the remainder despite drop_remainder=False",
    link="https://github.com/google/grain/commit/5bad1a2ef35c1ac189e8422a2f1b6ca0a8908514",
    kind="silent",
    when="A DataLoader with ShardOptions(drop_remainder=False) reads a number of records that does not "
    "divide by the ranks.",
    harm="Some records are never read, so an evaluation misses them.",
    symptom=r"no rank read the records \[\d",
    features=["stateful-loader", "metrics"],
    signs=["ShardOptions", "ShardByJaxProcess"],
    at_fault="grain._src.python.data_loader:_SamplerMapDataset",
)


def check(rank: int, world_size: int, count: int) -> None:
    shard = grain.ShardOptions(rank, world_size, drop_remainder=False)
    sampler = grain.IndexSampler(count, shard_options=shard, shuffle=False, num_epochs=1)
    source: Any = list(range(count))
    by_rank: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(by_rank, list(grain.DataLoader(data_source=source, sampler=sampler)))
    read = sorted(record for each in by_rank for record in each)
    assert set(read) == set(source), f"no rank read the records {sorted(set(source) - set(read))}"
    assert read == source, f"the ranks read {by_rank}"


def control(rank: int, world_size: int) -> None:
    check(rank, world_size, 3 * world_size)


def trigger(rank: int, world_size: int) -> None:
    check(rank, world_size, 4 * world_size - 1)
