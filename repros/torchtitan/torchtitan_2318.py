"""The trainer divides a rank's summed loss by the tokens of all ranks, so the ranks' gradients must be added
up. `apply_fsdp` was changed to add them. `apply_ddp` was not, and still takes their mean.
"""

import inspect
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torchtitan.models.llama3.infra import parallelize

from distrepro.cases import Case

CASE = Case(
    id="torchtitan-2318",
    package="torchtitan",
    title="DDP averages the gradients that FSDP sums",
    link="https://github.com/pytorch/torchtitan/issues/2318",
    kind="silent",
    when="A model is replicated and not sharded: data_parallel_replicate_degree is above 1, and "
    "data_parallel_shard_degree is 1.",
    harm="Gradients and their norm are too small by the number of ranks, so clipping acts too late.",
    symptom=r"DDP's gradient is FSDP's over the number of ranks",
    component=["torchtitan.models.llama3.infra.parallelize:apply_ddp"],
    features=["ddp"],
    signs=["data_parallel_replicate_degree"],
    at_fault="torchtitan.models.llama3.infra.parallelize:apply_ddp",
)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tok_embeddings = self.norm = self.output = None
        self.layers = torch.nn.ModuleDict({"0": torch.nn.Linear(1, 1, bias=False)})

    def forward(self, rows: torch.Tensor) -> Any:
        return self.layers["0"](rows).sum()


def check(device: torch.device, value: float) -> None:
    size = torch.distributed.get_world_size()
    mesh, sharded, replicated = init_device_mesh(device.type, (size,)), Model().to(device), Model().to(device)
    parallelize.apply_fsdp(sharded, mesh, torch.float32, torch.float32, False)
    for part in (each for each in sharded.modules() if isinstance(each, FSDPModule)):
        part.set_force_sum_reduction_for_comms(True)  # gloo cannot scale while it sums
    flags = [False] * (len(inspect.signature(parallelize.apply_ddp).parameters) - 2)  # nothing is compiled
    parallelize.apply_ddp(replicated, mesh, *flags)
    for model in (sharded, replicated):
        model(torch.full((1, 1), value * size, device=device)).backward()
    got, expected = replicated.layers["0"].weight.grad, sharded.layers["0"].weight.grad.full_tensor()
    assert not value or got * size != expected, "DDP's gradient is FSDP's over the number of ranks"
    assert got == expected, f"DDP's gradient is {got.item()}, and FSDP's is {expected.item()}"


def control(rank_device: torch.device) -> None:
    check(rank_device, 0.0)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, 1.0)
