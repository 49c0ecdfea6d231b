"""A norm along a sharded dimension stays pending: each rank holds its shard's norm, and these are later
squared, added and rooted. That placement calls its reduction "sum", so `common_reduction_strategy` lets a
following `sum` run on each rank's part first. The result is the norm of the ranks' sums, not the sum of the
norms.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import assert_right, counting, gathered, placed, replicated

CASE = Case(
    id="torch-172288",
    package="torch",
    title="The sum of a DTensor's norms along a sharded dimension is too small",
    link="https://github.com/pytorch/pytorch/pull/172288",
    kind="silent",
    when="Norms are taken along a sharded dimension of a DTensor, and then summed.",
    harm="The sum is too small, so a penalty such as a group lasso is wrong.",
    symptom=r"AssertionError: this is the norm of the ranks' sums",
    workaround="Redistribute the norms to Replicate before you sum them.",
    features=["dtensor", "tensor-parallel", "fsdp2", "unusual-calls"],
    signs=["vector_norm", "norm"],
    at_fault="torch.distributed.tensor._ops._math_ops:common_reduction_strategy",
)


def check_sum_of_norms(world_size: int, device: torch.device, dim: int, replicate: bool = False) -> None:
    lengths = counting(device, world_size)  # of the columns of a diagonal matrix
    norms = torch.linalg.vector_norm(placed(lengths.diag(), Shard(dim)), dim=0)
    total = (replicated(norms) if replicate else norms).sum()
    assert_right(gathered(total), lengths.sum(), lengths.norm(), "this is the norm of the ranks' sums")


def control(world_size: int, rank_device: torch.device) -> None:
    check_sum_of_norms(world_size, rank_device, dim=1)


def trigger(world_size: int, rank_device: torch.device) -> None:
    check_sum_of_norms(world_size, rank_device, dim=0)


def workaround(world_size: int, rank_device: torch.device) -> None:
    check_sum_of_norms(world_size, rank_device, dim=0, replicate=True)
