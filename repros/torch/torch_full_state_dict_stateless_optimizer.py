"""To load a full state dict, `_load_optim_state_dict` takes the device from the tensors of the optimizer's
state, and asserts that it found one. SGD without momentum has no tensors. Its state dict, which holds the
learning rate, can be taken with `full_state_dict=True` and cannot be set again.
"""

from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

from distrepro.cases import Case

CASE = Case(
    id="torch-full-state-dict-stateless-optimizer",
    package="torch",
    title="A full state dict cannot be loaded into plain SGD",
    kind="crash",
    when="An optimizer without tensors in its state, such as SGD without momentum, is loaded with "
    "full_state_dict=True.",
    harm="The resume fails with AssertionError.",
    # In older releases the assertion has no message.
    symptom=r"AssertionError(: Expected device to be set|\n\s*in _load_optim_state_dict <)",
    workaround="Give every rank the state dict of such an optimizer, and set it without full_state_dict.",
    features=["resume", "ddp", "fsdp2", "tensor-parallel", "pipeline", "unusual-calls"],
    signs=["full_state_dict"],
    at_fault="torch.distributed.checkpoint.state_dict:_load_optim_state_dict",
)


def build(device: torch.device, rate: float, momentum: float) -> tuple[Any, Any]:
    model = DistributedDataParallel(torch.nn.Linear(2, 2, device=device))
    return model, torch.optim.SGD(model.parameters(), lr=rate, momentum=momentum)


def check(device: torch.device, *, momentum: float, set_as_full: bool) -> None:
    model, optimizer = build(device, 0.25, momentum)
    saved = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))

    model, optimizer = build(device, 1.0, momentum)
    set_optimizer_state_dict(model, optimizer, saved, options=StateDictOptions(full_state_dict=set_as_full))
    got = optimizer.param_groups[0]["lr"]
    assert got == 0.25, f"the learning rate is {got}, expected the saved 0.25"


def control(rank_device: torch.device) -> None:
    check(rank_device, momentum=0.9, set_as_full=True)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, momentum=0.0, set_as_full=True)


def workaround(rank_device: torch.device) -> None:
    check(rank_device, momentum=0.0, set_as_full=False)
