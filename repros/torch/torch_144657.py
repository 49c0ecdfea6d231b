"""`dcp.async_save` should copy the state before it returns, so that training can go on. It stages the state
by moving each tensor to the CPU, which copies nothing that is there already. The writing thread then reads
the live tensors, in whatever state later steps have left them. On a GPU that still applies to offloaded
parameters and to Adam's count of steps. The case holds that thread back, so that the race has one outcome.
"""

import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from distrepro.cases import Case

CASE = Case(
    id="torch-144657",
    package="torch",
    title="async_save writes CPU tensors as later steps have changed them",
    link="https://github.com/pytorch/pytorch/issues/144657",
    kind="silent",
    when="A CPU tensor changes after dcp.async_save has returned, and before the checkpoint is written.",
    harm="The checkpoint mixes the values of different steps.",
    symptom=r"AssertionError: the checkpoint has the value from after async_save returned",
    workaround="Pass async_save a state dict in which the CPU tensors are clones.",
    features=["resume", "ddp", "fsdp2", "tensor-parallel", "pipeline"],
    signs=["async_save"],
    at_fault="torch.distributed.checkpoint.staging:BlockingAsyncStager.stage",
)


class HeldPlanner(dcp.DefaultSavePlanner):
    """Stands for slow storage: nothing is written before `release` is set."""

    def __init__(self) -> None:
        super().__init__()
        self.release = threading.Event()

    def create_local_plan(self) -> Any:
        self.release.wait()
        return super().create_local_plan()


def check(folder: Path, *, train_on: bool, clone: bool) -> None:
    weight, planner, group = torch.ones(1), HeldPlanner(), dist.new_group(backend="gloo")
    state = {"weight": weight.clone() if clone else weight}
    saving: Any = dcp.async_save(state, checkpoint_id=folder, planner=planner, process_group=group)
    if train_on:
        weight += 1
    planner.release.set()
    saving.result()

    loaded = {"weight": torch.zeros(1)}
    dcp.load(loaded, checkpoint_id=folder, process_group=group)
    got = loaded["weight"].item()
    assert got != 2, f"the checkpoint has the value from after async_save returned: {got}, expected 1.0"
    assert got == 1, f"the checkpoint has {got}, expected 1.0"


def control(shared_tmp_path: Path) -> None:
    check(shared_tmp_path, train_on=False, clone=False)


def trigger(shared_tmp_path: Path) -> None:
    check(shared_tmp_path, train_on=True, clone=False)


def workaround(shared_tmp_path: Path) -> None:
    check(shared_tmp_path, train_on=True, clone=True)
