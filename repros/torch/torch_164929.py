"""To have a state to return, `get_optimizer_state_dict` makes an optimizer that has none take a step, with
zero gradients and a learning rate of zero (`_init_optim_state`). The weights stay, but Adam counts the step.
Its bias correction is one step ahead from then on, and its first update is 74% of the right size. Momentum
with weight decay keeps a trace of that step too. `get_state_dict` does the same.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel

from distrepro.cases import Case

CASE = Case(
    id="torch-164929",
    package="torch",
    title="get_optimizer_state_dict before the first step changes Adam's updates",
    link="https://github.com/pytorch/pytorch/issues/164929",
    kind="silent",
    when="get_optimizer_state_dict or get_state_dict is called before the first step, as for a first "
    "checkpoint.",
    harm="The run differs from one that took no state dict.",
    symptom=r"AssertionError: Adam took its first step for its second",
    workaround="Call optimizer.state.clear() afterwards, unless you are about to load a checkpoint. Do not "
    "resume from an optimizer's state that was saved before the first step.",
    features=["resume", "ddp", "fsdp2", "tensor-parallel", "pipeline"],
    signs=["get_optimizer_state_dict", "get_state_dict"],
    at_fault="torch.distributed.checkpoint.state_dict:_init_optim_state",
)
RATE = 0.5


def check(device: torch.device, before_training: Callable[[Any, Any], Any]) -> None:
    layer = torch.nn.Linear(1, 1, bias=False, device=device)
    torch.nn.init.zeros_(layer.weight)
    model = DistributedDataParallel(layer)
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE, betas=(0.9, 0.999))
    before_training(model, optimizer)
    model(torch.ones(1, 1, device=device)).sum().backward()
    optimizer.step()

    # Adam's first update is as large as the learning rate, unless its moments are corrected as for step 2.
    got, as_second = -layer.weight.item(), RATE * (0.1 / (1 - 0.9**2)) / (0.001 / (1 - 0.999**2)) ** 0.5
    report = f"the update is {got:.4f}, expected {RATE}"
    assert abs(got - as_second) > 1e-4, f"Adam took its first step for its second: {report}"
    assert abs(got - RATE) < 1e-4, report


def control(rank_device: torch.device) -> None:
    check(rank_device, lambda model, optimizer: optimizer.state_dict())


def trigger(rank_device: torch.device) -> None:
    check(rank_device, get_optimizer_state_dict)


def workaround(rank_device: torch.device) -> None:
    def get_and_clear(model: Any, optimizer: Any) -> None:
        get_optimizer_state_dict(model, optimizer)
        optimizer.state.clear()

    check(rank_device, get_and_clear)
