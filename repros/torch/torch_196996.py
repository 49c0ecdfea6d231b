"""While gradients are not synchronised, FSDP2 accumulates them in `reduce_dtype`. A parameter that gets its
first gradient in the last micro-batch has nothing accumulated, so `post_backward` takes that gradient as it
is, in `param_dtype`. `foreach_reduce` then finds two dtypes in one group, and raises.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from distrepro.cases import Case
from distrepro_repros.torch._fsdp import Branching, batch, gradient

CASE = Case(
    id="torch-196996",
    package="torch",
    title="FSDP2 mixed precision fails on a parameter that only the last micro-batch uses",
    link="https://github.com/pytorch/pytorch/issues/196996",
    kind="crash",
    when="FSDP2 has gradient accumulation without syncing, its reduce_dtype differs from param_dtype, and "
    "a parameter is first used in the last micro-batch.",
    harm="The backward pass raises AssertionError.",
    symptom=r"AssertionError: FSDP reduce-scatter expects uniform gradient dtype",
    workaround="Sync in every micro-batch: do not call set_requires_gradient_sync(False).",
    features=["fsdp2", "accumulation", "mixed-precision", "unusual-model"],
    at_fault="torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.post_backward",
)


def check(rank: int, world_size: int, device: torch.device, *, branch_early: bool, sync_early: bool) -> None:
    model: Any = Branching()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    fully_shard(model, mesh=init_device_mesh(device.type, (world_size,)), mp_policy=policy)
    for branch, sync in [(branch_early, sync_early), (True, True)]:
        model.set_requires_gradient_sync(sync)
        model(batch(rank + 1, device), branch).sum().backward()

    mean_input = (world_size + 1) / 2
    got = gradient(model.always.weight), gradient(model.sometimes.weight)
    expected = 2 * mean_input, (1 + branch_early) * mean_input
    assert got == expected, f"the gradients are {got}, expected {expected}"


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, branch_early=True, sync_early=False)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, branch_early=False, sync_early=False)


def workaround(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, branch_early=False, sync_early=True)
