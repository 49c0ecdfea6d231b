"""With `static_graph=True`, `_DDPSink.backward` queues the first backward pass's delayed all-reduce without
asking whether that pass is to be synchronised. Under `no_sync()` the forward pass has not prepared the
reducer for one, and an internal assertion of the reducer fails. Gradient accumulation always begins so.
"""

import contextlib

import torch
from torch.nn.parallel import DistributedDataParallel

from distrepro.cases import Case

CASE = Case(
    id="torch-143580",
    package="torch",
    title="DDP with static_graph fails when its first backward pass is under no_sync",
    link="https://github.com/pytorch/pytorch/issues/143580",
    kind="crash",
    when="DistributedDataParallel has static_graph=True, and gradient accumulation under no_sync().",
    harm="The first backward pass fails an internal assertion.",
    symptom=r"RuntimeError: expect_autograd_hooks_ INTERNAL ASSERT FAILED",
    workaround="Accumulate without no_sync(), at the cost of an all-reduce in each micro-batch.",
    features=["ddp", "accumulation"],
    signs=["static_graph"],
    at_fault="torch.nn.parallel.distributed:_DDPSink.backward",
)


def check(rank: int, world_size: int, device: torch.device, *, static_graph: bool, no_sync: bool) -> None:
    layer = torch.nn.Linear(1, 1, bias=False, device=device)
    model = DistributedDataParallel(layer, static_graph=static_graph)
    batch = torch.full((1, 1), rank + 1.0, device=device)
    for step in range(3):  # a static graph's later steps take another path than its first
        model.zero_grad()
        with model.no_sync() if no_sync else contextlib.nullcontext():
            model(batch).sum().backward()
        model(batch).sum().backward()
        assert layer.weight.grad is not None, f"step {step} has no gradient"
        got, expected = layer.weight.grad.item(), world_size + 1  # twice the ranks' mean input
        assert abs(got - expected) < 1e-5, f"step {step}'s gradient is {got}, expected {expected}"


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, static_graph=False, no_sync=True)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, static_graph=True, no_sync=True)


def workaround(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, static_graph=True, no_sync=False)
