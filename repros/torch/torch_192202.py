"""`set_optimizer_state_dict` takes a parameter's saved state only if the parameter requires a gradient at
that moment (`_split_optim_state_dict`). One that was trained and is frozen for now loses its state without a
word, and starts afresh when it is trained again. `Optimizer.load_state_dict` keeps that state.
"""

import copy
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel

from distrepro.cases import Case

CASE = Case(
    id="torch-192202",
    package="torch",
    title="set_optimizer_state_dict drops the state of a frozen parameter",
    link="https://github.com/pytorch/pytorch/issues/192202",
    kind="silent",
    when="set_optimizer_state_dict resumes from a checkpoint while a parameter that was trained earlier is "
    "frozen.",
    harm="Once it is unfrozen, the parameter is trained without its moments and its count of steps.",
    symptom=r"AssertionError: the frozen bias has lost its state",
    workaround="Load the checkpoint while the parameter requires a gradient, and freeze it afterwards.",
    features=["resume", "ddp", "fsdp2", "tensor-parallel", "pipeline", "frozen-weights"],
    signs=["set_optimizer_state_dict", "set_state_dict"],
    at_fault="torch.distributed.checkpoint.state_dict:_split_optim_state_dict",
)


def build(device: torch.device) -> tuple[Any, Any]:
    model = DistributedDataParallel(torch.nn.Linear(1, 1, device=device))
    return model, torch.optim.Adam(model.parameters(), betas=(0.5, 0.75))


def check(device: torch.device, *, frozen: bool, frozen_for_the_load: bool) -> None:
    model, optimizer = build(device)
    model(torch.ones(1, 1, device=device)).sum().backward()  # the bias's gradient is 1
    optimizer.step()
    optimizer.zero_grad()
    model.module.bias.requires_grad_(not frozen)
    saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))

    model, optimizer = build(device)
    model.module.bias.requires_grad_(not frozen_for_the_load)
    set_optimizer_state_dict(model, optimizer, saved)
    model.module.bias.requires_grad_(not frozen)

    got = {name: value.item() for name, value in optimizer.state[model.module.bias].items()}
    expected = {"step": 1, "exp_avg": 0.5, "exp_avg_sq": 0.25}
    assert got or not frozen, f"the frozen bias has lost its state, which was {expected}"
    assert got == expected, f"the bias's state is {got}, expected {expected}"


def control(rank_device: torch.device) -> None:
    check(rank_device, frozen=False, frozen_for_the_load=False)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, frozen=True, frozen_for_the_load=True)


def workaround(rank_device: torch.device) -> None:
    check(rank_device, frozen=True, frozen_for_the_load=False)
