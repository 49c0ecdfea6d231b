"""Under sequence parallelism, a parameter that tensor parallelism replicates, such as a norm's weight, has a
partial gradient on each rank. FSDP2 sums these in `FSDPParam._get_grad_inner_tensor`, before it casts the
gradient to `reduce_dtype`. That all-reduce therefore runs in `param_dtype`, although `reduce_dtype` is
documented as the dtype of both the reduce-scatter and the all-reduce.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from distrepro.cases import Case
from distrepro_repros.torch._fsdp import Scale, batch, gradient

CASE = Case(
    id="torch-190626",
    package="torch",
    title="FSDP2 sums tensor-parallel gradients in bfloat16 although reduce_dtype is float32",
    link="https://github.com/pytorch/pytorch/issues/190626",
    kind="silent",
    when="FSDP2 with mixed precision is combined with SequenceParallel, which replicates parameters such "
    "as a norm's.",
    harm="That parameter's gradient is rounded to param_dtype, so small shares of it are lost.",
    symptom=r"AssertionError: the ranks' gradients were summed in bfloat16",
    workaround="Give such modules, usually the norms, a fully_shard call of their own with "
    "MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype=torch.bfloat16).",
    features=["fsdp2", "tensor-parallel", "mixed-precision"],
    signs=["SequenceParallel"],
    at_fault="torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._get_grad_inner_tensor",
    no_patch="The sum is taken deep inside FSDP2's backward pass, in code that differs by release, and no "
    "patch there could be tried on a GPU's streams.",
)
MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def check(rank: int, world_size: int, device: torch.device, *, largest: int, own_policy: bool) -> None:
    """Rank 0's gradient is `largest`, and each other rank's is 1. All of them are exact in bfloat16."""
    mesh = init_device_mesh(device.type, (1, world_size), mesh_dim_names=("dp", "tp"))
    norm: Any = Scale().to(device)
    model = torch.nn.Sequential(norm)
    parallelize_module(norm, mesh["tp"], SequenceParallel(sequence_dim=0, use_local_output=True))
    if own_policy:
        policy = MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype=torch.bfloat16)
        fully_shard(norm, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=MIXED)
    model(batch(largest if rank == 0 else 1, device).unsqueeze(0)).sum().backward()

    got, expected = gradient(norm.weight), float(largest + world_size - 1)
    assert got != largest, f"the ranks' gradients were summed in bfloat16: {got}, expected {expected}"
    assert got == expected, f"the gradient is {got}, expected {expected}"


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, largest=64, own_policy=False)  # bfloat16 holds this sum too


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, largest=1024, own_policy=False)  # the next bfloat16 is 1032


def workaround(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, largest=1024, own_policy=True)
