"""`index_add_` gets its sharding rule from its decomposition, and that rule may redistribute the tensor that
is written to. Along a sharded dimension the tensor is gathered, and the sum goes to the gathered copy. The
dispatcher, in `_dispatch.py`, then gives the DTensor the copy's placement but not its data. Each rank is left
with its old shard, labelled as the whole tensor.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Placement, Replicate, Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import (
    assert_right,
    counting,
    gathered,
    if_offered,
    placed,
    unless_refused,
)

CASE = Case(
    id="torch-dtensor-index-add-lost",
    package="torch",
    title="index_add_ along a DTensor's sharded dimension loses the write and corrupts the tensor",
    kind="silent",
    when="index_add_ is called on a DTensor, along the dimension that is sharded.",
    harm="Nothing is added, and each rank takes its own shard for the whole tensor from then on.",
    symptom=r"AssertionError: the write was lost, and this rank's shard passes for the whole",
    workaround="Call index_add, without the underscore, and use the tensor that it returns.",
    found_by="dtensor",
    features=["dtensor", "tensor-parallel", "fsdp2", "unusual-calls"],
    signs=["index_add_"],
    at_fault="torch.distributed.tensor._dispatch:OpDispatcher._dispatch_fast_path_python_tail",
)


def check_totals(rank: int, world_size: int, device: torch.device, layout: Placement, in_place: bool) -> None:
    before = counting(device, 2 * world_size)
    index = torch.tensor([0, len(before) - 1], device=device)
    added = counting(device, 2)
    totals: torch.Tensor = placed(before, layout)
    if in_place:
        totals.index_add_(0, placed(index, Replicate()), placed(added, Replicate()))
    else:
        totals = totals.index_add(0, placed(index, Replicate()), placed(added, Replicate()))
    fault = "the write was lost, and this rank's shard passes for the whole"
    assert_right(gathered(totals), before.index_add(0, index, added), before.chunk(world_size)[rank], fault)


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    with if_offered():
        check_totals(rank, world_size, rank_device, Replicate(), in_place=True)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    with unless_refused():
        check_totals(rank, world_size, rank_device, Shard(0), in_place=True)


def workaround(rank: int, world_size: int, rank_device: torch.device) -> None:
    check_totals(rank, world_size, rank_device, Shard(0), in_place=False)
