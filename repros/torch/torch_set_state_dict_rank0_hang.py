"""With `broadcast_from_rank0=True`, only rank 0 needs to hold the checkpoint, and the others pass empty
dicts. `set_state_dict` takes an empty model state to mean that only the optimizer is to be loaded
(`optim_only=not model_state_dict`). Those ranks return with their old weights, and rank 0 waits for them in
the broadcast of the model. PyTorch's issue 157781, a hang in the same function, may be related.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as state_dicts

from distrepro.cases import Case

CASE = Case(
    id="torch-set-state-dict-rank0-hang",
    package="torch",
    title="set_state_dict hangs when only rank 0 holds the checkpoint",
    kind="hang",
    when="set_state_dict is called with broadcast_from_rank0=True, and the other ranks pass empty dicts.",
    harm="Rank 0 never returns, and the other ranks go on without the saved weights.",
    symptom=r"(?s)(hang|mismatch): .*in _load_model_state_dict",
    timeout=5,
    workaround="Call set_model_state_dict and then set_optimizer_state_dict, with the same options.",
    found_by="fsdp",
    features=["resume", "ddp", "fsdp2", "tensor-parallel", "pipeline"],
    signs=["set_state_dict"],
    at_fault="torch.distributed.checkpoint.state_dict:set_state_dict",
)
OPTIONS = state_dicts.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


def build(device: torch.device) -> tuple[Any, Any]:
    model = torch.nn.Linear(1, 1, bias=False, device=device)
    torch.nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def check(device: torch.device, load: Callable[[Any, Any, Any, Any], None], *, has_checkpoint: bool) -> None:
    model, optimizer = build(device)
    model(torch.ones(1, 1, device=device)).sum().backward()
    optimizer.step()
    saved = state_dicts.get_state_dict(model, optimizer)

    model, optimizer = build(device)
    waiting_room = dist.new_group(backend="gloo")
    weights, moments = saved if has_checkpoint else ({}, {})
    load(model, optimizer, weights, moments)
    dist.barrier(waiting_room)  # in a group of its own, so that it cannot answer rank 0's broadcast

    got = model.weight.item(), optimizer.state[model.weight]["momentum_buffer"].item()
    assert got == (-0.5, 1.0), f"the weight and its momentum are {got}, expected (-0.5, 1.0)"


def together(model: Any, optimizer: Any, weights: Any, moments: Any) -> None:
    state_dicts.set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=OPTIONS
    )


def separately(model: Any, optimizer: Any, weights: Any, moments: Any) -> None:
    state_dicts.set_model_state_dict(model, weights, options=OPTIONS)
    state_dicts.set_optimizer_state_dict(model, optimizer, moments, options=OPTIONS)


def control(rank_device: torch.device) -> None:
    check(rank_device, together, has_checkpoint=True)


def trigger(rank: int, rank_device: torch.device) -> None:
    check(rank_device, together, has_checkpoint=rank == 0)


def workaround(rank: int, rank_device: torch.device) -> None:
    check(rank_device, separately, has_checkpoint=rank == 0)
