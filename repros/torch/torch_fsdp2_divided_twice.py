"""Where a shard group has one rank, FSDP2's `foreach_reduce` copies the gradient in place of a
reduce-scatter, and divides the copy by the factor of `set_gradient_divide_factor`. That stands in for a
reduction that scales. But in fp16, or with `set_force_sum_reduction_for_comms(True)`, the reduction is a
plain sum, and the function divides by the factor in a step of its own. On such a mesh it does both.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from distrepro.cases import Case
from distrepro_repros.torch._fsdp import Scale, batch, gradient

CASE = Case(
    id="torch-fsdp2-divided-twice",
    package="torch",
    title="FSDP2 applies the gradient divide factor twice when a shard group has one rank",
    kind="silent",
    when="FSDP2 has set_gradient_divide_factor on a mesh whose shard dimension has one rank, and reduces in "
    "fp16 or has set_force_sum_reduction_for_comms.",
    harm="Its gradients are too small by that factor.",
    symptom=r"AssertionError: the gradient was divided by 2 twice",
    variants={"sums": ["forced", "fp16"]},
    component=["torch.distributed.fsdp:FSDPModule.set_force_sum_reduction_for_comms"],
    workaround="Set the divide factor to 1, and divide the loss or that module's gradients yourself.",
    found_by="fsdp",
    features=["fsdp2"],
    signs=["set_gradient_divide_factor"],
    at_fault="torch.distributed.fsdp._fully_shard._fsdp_collectives:foreach_reduce",
)
FACTOR = 2


def check(rank: int, world_size: int, device: torch.device, sums: str, *, shards: int, by_fsdp: bool) -> None:
    mesh = init_device_mesh(device.type, (world_size // shards, shards), mesh_dim_names=("replica", "shard"))
    model: Any = Scale()
    policy = MixedPrecisionPolicy(param_dtype=torch.float16 if sums == "fp16" else None)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    model.set_force_sum_reduction_for_comms(sums == "forced")
    model.set_gradient_divide_factor(FACTOR if by_fsdp else 1)
    loss = model(batch(rank + 1, device)).sum()
    (loss if by_fsdp else loss / FACTOR).backward()

    got, expected = gradient(model.weight), sum(range(1, world_size + 1)) / FACTOR
    assert got != expected / FACTOR, f"the gradient was divided by {FACTOR} twice: {got}, expected {expected}"
    assert got == expected, f"the gradient is {got}, expected {expected}"


def control(sums: str, rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, sums, shards=world_size, by_fsdp=True)


def trigger(sums: str, rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, sums, shards=1, by_fsdp=True)


def workaround(sums: str, rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, sums, shards=1, by_fsdp=False)
