"""A scan along a sharded dimension needs the whole of it, so `scan_strategy` replicates that dimension first.
It compares `dim` with the sharded dimension as it was given, and -1 equals none. Each rank then scans its own
shard, starting from nothing. `cumprod` and `logcumsumexp` have the same rule.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import assert_right, counting, gathered, if_offered, placed

CASE = Case(
    id="torch-dtensor-cumsum-negative-dim",
    package="torch",
    title="cumsum(-1) of a DTensor scans each shard alone",
    kind="silent",
    when="cumsum, cumprod or logcumsumexp names the sharded dimension of a DTensor by a negative number.",
    harm="The running total starts again at each shard, as do positions that are computed from a mask.",
    symptom=r"AssertionError: the sum starts again at each shard",
    workaround="Give the dimension as a positive number, such as x.ndim - 1.",
    found_by="dtensor",
    features=["dtensor", "tensor-parallel", "unusual-calls"],
    signs=["cumsum", "cumprod", "logcumsumexp"],
    at_fault="torch.distributed.tensor._ops._math_ops:scan_strategy",
)


def check_positions(world_size: int, device: torch.device, sharded: int, dim: int) -> None:
    mask = torch.ones(world_size, 2 * world_size, device=device)
    got = gathered(placed(mask, Shard(sharded)).cumsum(dim))
    expected = counting(device, 2 * world_size).expand_as(mask)
    restarting = counting(device, 2).repeat(world_size, world_size)
    assert_right(got, expected, restarting, "the sum starts again at each shard")


def control(world_size: int, rank_device: torch.device) -> None:
    with if_offered():
        check_positions(world_size, rank_device, sharded=0, dim=-1)


def trigger(world_size: int, rank_device: torch.device) -> None:
    check_positions(world_size, rank_device, sharded=1, dim=-1)


def workaround(world_size: int, rank_device: torch.device) -> None:
    check_positions(world_size, rank_device, sharded=1, dim=1)
