"""An optimizer has no state for a parameter that never had a gradient. `get_optimizer_state_dict` fills in
missing state only if there is none at all (`_init_optim_state`), so the checkpoint lacks that parameter. The
resumed run's optimizer is new, gets state for every parameter, and has `dcp.load` look for keys that were
never saved. This is the first of the report's two faults.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel

from distrepro.cases import Case

CASE = Case(
    id="torch-dcp-unused-parameter",
    package="torch",
    title="A checkpoint cannot be loaded if a parameter had no gradient before it was saved",
    link="https://github.com/pytorch/pytorch/issues/192202",
    kind="crash",
    when="The optimizer is saved with torch.distributed.checkpoint while a trainable parameter has not yet "
    "had a gradient.",
    harm="The save succeeds, and the resume fails on a missing key.",
    symptom=r"Missing key in checkpoint state_dict: \S*\bstate\.\w",
    workaround="Pass planner=DefaultLoadPlanner(allow_partial_load=True) to dcp.load. That also passes over "
    "keys that are missing by mistake, so load the model in a call of its own.",
    features=["resume", "ddp", "fsdp2", "tensor-parallel", "pipeline", "unusual-model"],
    signs=["get_optimizer_state_dict", "get_state_dict"],
    at_fault="torch.distributed.checkpoint.state_dict:_init_optim_state",
)


class WithSpare(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.main, self.spare = torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(torch.ones(1))

    def forward(self, use_spare: bool) -> Any:
        return (self.main + self.spare if use_spare else self.main).sum()


def build(device: torch.device) -> tuple[Any, Any]:
    model = DistributedDataParallel(WithSpare().to(device), find_unused_parameters=True)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def step(model: Any, optimizer: Any, use_spare: bool) -> None:
    model(use_spare).backward()
    optimizer.step()
    optimizer.zero_grad()


def check(device: torch.device, folder: Path, *, use_spare: bool, planner: Any = None) -> None:
    model, optimizer = build(device)
    step(model, optimizer, use_spare)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)

    model, optimizer = build(device)
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder, planner=planner)
    set_optimizer_state_dict(model, optimizer, state)
    step(model, optimizer, use_spare=True)

    # Each gradient is 1, and half of the first step's is left.
    got = [round(optimizer.state[each]["momentum_buffer"].item(), 3) for each in model.parameters()]
    expected = [1.5, 1.5 if use_spare else 1.0]
    assert got == expected, f"after the resume the momenta are {got}, expected {expected}"


def control(rank_device: torch.device, shared_tmp_path: Path) -> None:
    check(rank_device, shared_tmp_path, use_spare=True)


def trigger(rank_device: torch.device, shared_tmp_path: Path) -> None:
    check(rank_device, shared_tmp_path, use_spare=False)


def workaround(rank_device: torch.device, shared_tmp_path: Path) -> None:
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    check(rank_device, shared_tmp_path, use_spare=False, planner=planner)
