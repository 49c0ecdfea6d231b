"""A slice of a tensor is a view, and a write to it changes the tensor. To slice a sharded dimension,
DTensor's rule for `slice` first gathers that dimension into a new tensor, and returns a view of the copy. A
write goes to the copy and is dropped with it. Indexing one row does the same. FSDP2 shards parameters by
rows, so this is how zeroing an embedding's padding row, or initialising part of a fused weight, comes to do
nothing.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard, distribute_tensor

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import assert_right, counting, gathered, placed, unless_refused

CASE = Case(
    id="torch-139735",
    package="torch",
    title="A write to a slice of a DTensor's sharded dimension is lost",
    link="https://github.com/pytorch/pytorch/issues/139735",
    kind="silent",
    when="A slice or a row of a DTensor, such as a weight under FSDP2 or tensor parallelism, is changed in "
    "place along the sharded dimension.",
    harm="The tensor keeps its old values, so an initialisation such as weight[:2].zero_() does nothing.",
    symptom=r"AssertionError: the write was lost",
    workaround="Write to the result of full_tensor(), distribute that again, and copy_ it into the DTensor.",
    found_by="dtensor",
    features=["fsdp2", "tensor-parallel", "dtensor"],
    signs=["to_empty", "reset_parameters", "init_weights"],
    no_patch="A slice is made before anything says that it will be written to, so a patch would have to "
    "refuse slices that are only read.",
)


def check_write(world_size: int, device: torch.device, dim: int, through_whole: bool = False) -> None:
    before = counting(device, 2 * world_size, world_size)
    weight = placed(before, Shard(dim))
    if through_whole:
        whole = weight.full_tensor()
        whole[:1].zero_()
        weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements))
    else:
        weight[:1].zero_()
    expected = torch.cat([torch.zeros_like(before[:1]), before[1:]])
    assert_right(gathered(weight), expected, before, "the write was lost")


def control(world_size: int, rank_device: torch.device) -> None:
    check_write(world_size, rank_device, dim=1)


def trigger(world_size: int, rank_device: torch.device) -> None:
    with unless_refused():
        check_write(world_size, rank_device, dim=0)


def workaround(world_size: int, rank_device: torch.device) -> None:
    check_write(world_size, rank_device, dim=0, through_whole=True)
