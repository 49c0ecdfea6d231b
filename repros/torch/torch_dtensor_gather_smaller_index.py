"""`gather` allows an index that is smaller than the input in the other dimensions: row i of the index still
reads row i of the input. DTensor's rule for it lets both stay sharded on such a dimension without comparing
their sizes. Their shards then start at different rows, and every rank but the first reads the wrong ones.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import counting, gathered, placed, same

CASE = Case(
    id="torch-dtensor-gather-smaller-index",
    package="torch",
    title="gather on DTensors reads the wrong rows if the index is smaller than the input",
    kind="silent",
    when="gather's input and index are sharded on another dimension than dim, in which the index is smaller.",
    harm="All ranks but the first pick their values from other rows of the input.",
    symptom=r"AssertionError: each rank read from the start of its own shard",
    workaround="Slice the input to the index's size in the other dimensions first.",
    found_by="dtensor",
    features=["dtensor", "tensor-parallel", "fsdp2", "unusual-calls"],
)


def check_gather(world_size: int, device: torch.device, rows: int, trim: bool = False) -> None:
    """The index has one row for each rank, and the input has `rows` for each."""
    scores = counting(device, rows * world_size, 3)
    index = torch.tensor([2, 0], device=device).repeat(world_size, 1)
    sharded = placed(scores, Shard(0))
    got = gathered((sharded[:world_size] if trim else sharded).gather(1, placed(index, Shard(0))))
    expected = scores.gather(1, index)
    values = f"got {got.tolist()}, expected {expected.tolist()}"
    if rows > 1:
        shard_starts = scores[::rows].gather(1, index)
        assert not same(got, shard_starts), f"each rank read from the start of its own shard: {values}"
    assert same(got, expected), values


def control(world_size: int, rank_device: torch.device) -> None:
    check_gather(world_size, rank_device, rows=1)


def trigger(world_size: int, rank_device: torch.device) -> None:
    check_gather(world_size, rank_device, rows=2)


def workaround(world_size: int, rank_device: torch.device) -> None:
    check_gather(world_size, rank_device, rows=2, trim=True)
