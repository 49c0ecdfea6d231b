"""The seedable sampler shuffles by its seed and the number of the epoch. `save_state` does not store that
number, so after `load_state` a restarted job counts from 0 again and repeats the orders it has already used.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case, NotOffered
from distrepro.invariants import assert_resume_matches
from distrepro_repros._accelerate import one_epoch, samples_of, start_accelerator

CASE = Case(
    id="accelerate-3996",
    package="accelerate",
    title="After load_state, the seedable sampler shuffles as in the first epoch",
    link="https://github.com/huggingface/accelerate/issues/3996",
    kind="silent",
    when="A job with use_seedable_sampler restarts after an epoch or more, and does not call set_epoch.",
    harm="The resumed run repeats earlier epochs' batches, and so differs from an uninterrupted one.",
    symptom=r"after load_state, epoch 2 has the order \[[\d, ]+\] of epoch 0",
    component=["accelerate.data_loader:SeedableRandomSampler"],
    settings={},
    features=["accelerate", "resume"],
    signs=["load_state"],
    at_fault="accelerate.checkpointing:save_accelerator_state",
)


def prepare_loader(accelerator: Any) -> Any:
    torch.manual_seed(5)
    dataset = list(range(6 * accelerator.num_processes))
    return accelerator.prepare(DataLoader(dataset, batch_size=2, shuffle=True))


def load_state(accelerator: Any, folder: Path) -> None:
    try:
        accelerator.load_state(str(folder))
    except KeyError as error:
        if error.args != ("step",):
            raise
        # Some releases cannot read their own checkpoint since torch.load defaults to weights_only.
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        accelerator.load_state(str(folder))


def check_resumes_after(epochs: int, rank: int, accelerator: Any) -> None:
    loader = prepare_loader(accelerator)

    def uninterrupted(folder: Path) -> list[int]:
        earlier = [samples_of(loader) for _ in range(epochs)]
        accelerator.save_state(str(folder))
        torch.save(earlier, folder / f"orders-{rank}.pt")
        order = one_epoch(accelerator, loader)
        assert order not in earlier, f"two epochs have the order {order}: the loader does not shuffle"
        return order

    def resumed(folder: Path) -> list[int]:
        load_state(accelerator, folder)
        order, earlier = samples_of(loader), torch.load(folder / f"orders-{rank}.pt")
        assert order not in earlier, (
            f"after load_state, epoch {epochs} has the order {order} of epoch {earlier.index(order)}"
        )
        return order

    assert_resume_matches(uninterrupted, resumed)


def start_seedable(device: torch.device) -> Any:
    try:
        return start_accelerator(device, use_seedable_sampler=True)
    except NotOffered:
        return start_accelerator(device)  # before it became an option, it was always on


def control(rank: int, rank_device: torch.device) -> None:
    accelerator = start_seedable(rank_device)
    check_resumes_after(0, rank, accelerator)
    loader = prepare_loader(accelerator)
    if samples_of(map(accelerator.gather, loader)) == samples_of(map(accelerator.gather, loader)):
        raise AssertionError("the seedable sampler gives every epoch the same order, even without a restart")


def trigger(rank: int, rank_device: torch.device) -> None:
    check_resumes_after(2, rank, start_seedable(rank_device))
