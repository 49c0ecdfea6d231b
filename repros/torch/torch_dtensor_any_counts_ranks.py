"""`any` along a sharded dimension leaves a sum of booleans pending, as `LINEAR_REDUCTION_OP_MAP` says. That
is a logical or only while the values stay boolean. A cast or a `sum` keeps the placement and makes numbers of
the ranks' parts, so one `True` counts once for every rank that saw one.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import assert_right, gathered, placed, replicated

CASE = Case(
    id="torch-dtensor-any-counts-ranks",
    package="torch",
    title="The result of any on a sharded DTensor counts ranks once it is summed or cast",
    kind="silent",
    when="any is taken along a sharded dimension of a DTensor, and the result is summed or cast to a number.",
    harm="Counts and masks are too large, by up to the number of ranks.",
    symptom=r"AssertionError: each column is counted once for every rank",
    workaround="Redistribute the mask to Replicate before you call any.",
    features=["dtensor", "tensor-parallel", "fsdp2", "unusual-calls"],
    at_fault="torch.distributed.tensor._ops._math_ops:LINEAR_REDUCTION_OP_MAP",
)


def check_count(world_size: int, device: torch.device, dim: int, replicate: bool = False) -> None:
    mask = placed(torch.ones(world_size, world_size, dtype=torch.bool, device=device), Shard(dim))
    count = (replicated(mask) if replicate else mask).any(0).sum()
    columns = torch.tensor(world_size, device=device)
    assert_right(gathered(count), columns, columns * world_size, "each column is counted once for every rank")


def control(world_size: int, rank_device: torch.device) -> None:
    check_count(world_size, rank_device, dim=1)


def trigger(world_size: int, rank_device: torch.device) -> None:
    check_count(world_size, rank_device, dim=0)


def workaround(world_size: int, rank_device: torch.device) -> None:
    check_count(world_size, rank_device, dim=0, replicate=True)
