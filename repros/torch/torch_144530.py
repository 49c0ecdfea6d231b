"""A zero-bubble schedule splits a stage's backward pass in two, and finds the weights' gradients with
`torch.autograd.grad`. That does not run the hooks by which DDP averages them. Only the first stage, whose
backward pass stays whole, is averaged.
"""

from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, layer, mean, stages_of

CASE = Case(
    id="torch-144530",
    package="torch",
    title="Under a zero-bubble schedule, DDP never averages a stage's gradients",
    link="https://github.com/pytorch/pytorch/issues/144530",
    kind="silent",
    when="Pipeline stages are wrapped in DistributedDataParallel, and the schedule splits the backward pass: "
    "interleaved zero bubble, ZBV or DualPipeV.",
    harm="Each replica trains on its own data alone, so the replicas drift apart.",
    symptom=r"the gradient is this replica's own",
    timeout=10,
    features=["pipeline"],
    signs=["ScheduleInterleavedZeroBubble", "ScheduleZBVZeroBubble", "ScheduleDualPipeV"],
    at_fault="torch.distributed.pipelining._backward:stage_backward_weight",
)


def check(kind: Any, device: torch.device) -> None:
    """Four ranks are two pipelines of two. Of fewer, each is a whole pipeline."""
    depth = 2 if torch.distributed.get_world_size() == 4 else 1
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size() // depth, depth))
    rank, size, replicas = mesh.get_local_rank(0), mesh.size(0), mesh.get_group(0)
    modules = [DistributedDataParallel(layer(device), process_group=replicas) for _ in range(2)]
    stages = stages_of(modules, device, mesh.get_group(1))
    feed(kind(stages, MICRO_BATCHES, loss_fn=mean).step, stages, 2.0**rank)
    got, expected = modules[1].module.weight.grad.item(), (2**size - 1) / size
    assert got != 2**rank, f"the gradient is this replica's own, {got}, expected {expected}"
    assert abs(got - expected) < 1e-5, f"the gradient is {got}, expected {expected}"


def control(rank_device: torch.device) -> None:
    check(pipelining.ScheduleInterleaved1F1B, rank_device)


def trigger(rank_device: torch.device) -> None:
    check(pipelining.ScheduleInterleavedZeroBubble, rank_device)
