"""`view(dtype)` has the sharding rule of `clone`, which keeps any placement. Where a sum is still pending, as
after a sum along a sharded dimension, each rank reinterprets the bits of its own part. The reduction then
adds up bit patterns.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import (
    assert_right,
    counting,
    gathered,
    if_offered,
    placed,
    replicated,
    unless_refused,
)

CASE = Case(
    id="torch-dtensor-view-dtype-partial",
    package="torch",
    title="view(dtype) of a DTensor with a pending sum adds up bit patterns",
    kind="silent",
    when="A Partial DTensor, such as a sum along a sharded dimension, is viewed as another dtype.",
    harm="The result has nothing to do with the bits of the tensor's values.",
    symptom=r"AssertionError: the bit patterns of the ranks' parts were added",
    workaround="Redistribute the tensor to Replicate before you view it as another dtype.",
    features=["dtensor", "tensor-parallel", "fsdp2", "unusual-calls"],
)


def check_bits(world_size: int, device: torch.device, dim: int, replicate: bool = False) -> None:
    whole = counting(device, world_size, world_size)
    sums = placed(whole, Shard(dim)).sum(0)
    bits = (replicated(sums) if replicate else sums).view(torch.int32)
    added = whole.view(torch.int32).sum(0, dtype=torch.int32)
    fault = "the bit patterns of the ranks' parts were added"
    assert_right(gathered(bits), whole.sum(0).view(torch.int32), added, fault)


def control(world_size: int, rank_device: torch.device) -> None:
    with if_offered():
        check_bits(world_size, rank_device, dim=1)


def trigger(world_size: int, rank_device: torch.device) -> None:
    with unless_refused():
        check_bits(world_size, rank_device, dim=0)


def workaround(world_size: int, rank_device: torch.device) -> None:
    check_bits(world_size, rank_device, dim=0, replicate=True)
