"""With `set_requires_all_reduce(False)`, HSDP keeps each `fully_shard` module's reduce-scattered gradient
aside, and adds it to that of the micro-batch that does all-reduce. If that micro-batch does not use the
module, `FSDPParamGroup.post_backward` finds no new gradient and returns early. What was kept is neither
all-reduced nor put in `.grad`, and stays until a later step uses the module. All ranks take the same branches
here, so their collectives match.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from distrepro.cases import Case
from distrepro_repros.torch._fsdp import Branching, batch, gradient

CASE = Case(
    id="torch-hsdp-unused-last-micro-batch",
    package="torch",
    title="HSDP drops the gradient of a layer that the last micro-batch does not use",
    kind="silent",
    when="HSDP has gradient accumulation with set_requires_all_reduce(False), and the last micro-batch "
    "skips a fully_shard module that an earlier one used.",
    harm="The optimizer's step leaves that module out.",
    symptom=r"AssertionError: the layer that the first micro-batch used has no gradient",
    workaround="All-reduce in every micro-batch: do not call set_requires_all_reduce(False).",
    found_by="fsdp",
    features=["fsdp2", "accumulation", "unusual-model"],
    signs=["set_requires_all_reduce"],
    at_fault="torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.post_backward",
    no_patch="It needs an all-reduce that FSDP2 does not make, in an order that all ranks must share, on "
    "streams that only a GPU has.",
)


def check(rank: int, world_size: int, device: torch.device, *, branch_last: bool, defer: bool) -> None:
    shards = 2 if world_size == 4 else 1  # there must be two replicas or more
    mesh = init_device_mesh(device.type, (world_size // shards, shards), mesh_dim_names=("replica", "shard"))
    model: Any = Branching()
    fully_shard(model.sometimes, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for branch, all_reduce in [(True, not defer), (branch_last, True)]:
        model.set_requires_all_reduce(all_reduce)
        model(batch(rank + 1, device), branch).sum().backward()

    mean_input = (world_size + 1) / 2
    got = gradient(model.always.weight), gradient(model.sometimes.weight)
    expected = 2 * mean_input, (1 + branch_last) * mean_input
    assert got != (expected[0], None), "the layer that the first micro-batch used has no gradient"
    assert got == expected, f"the gradients are {got}, expected {expected}"


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, branch_last=True, defer=True)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, branch_last=False, defer=True)


def workaround(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, branch_last=False, defer=False)
