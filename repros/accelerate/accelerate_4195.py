"""A stateful loader's state says how many batches of the epoch are done, but not which epoch it is or how it
was shuffled. A restarted job shuffles as it did for epoch 0 and skips that many batches, so the rest of the
epoch has the wrong samples.
"""

from itertools import islice
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro.invariants import assert_resume_matches
from distrepro_repros._accelerate import one_epoch, samples_of, start_accelerator

CASE = Case(
    id="accelerate-4195",
    package="accelerate",
    title="A shuffled stateful loader resumes a later epoch in the first epoch's order",
    link="https://github.com/huggingface/accelerate/issues/4195",
    kind="silent",
    when="A run with use_stateful_dataloader and shuffle=True resumes in the middle of an epoch after the "
    "first.",
    harm="In the resumed epoch some samples are trained on twice and others never.",
    symptom=r"resumed in epoch 1, it ends on \[[\d, ]+\] as epoch 0 did",
    requires=["torchdata>=0.8"],
    settings={},
    features=["accelerate", "stateful-loader", "resume"],
    signs=["use_stateful_dataloader"],
    at_fault="accelerate.data_loader:DataLoaderAdapter.state_dict",
)

STEPS_BEFORE, STEPS_AFTER = 4, 4


def check_resumes_in(epoch: int, rank: int, world_size: int, device: torch.device) -> None:
    accelerator = start_accelerator(device, use_stateful_dataloader=True)
    torch.manual_seed(5)
    dataset = list(range((STEPS_BEFORE + STEPS_AFTER) * world_size))
    loader = accelerator.prepare(DataLoader(dataset, shuffle=True))

    def uninterrupted(folder: Path) -> list[int]:
        earlier_endings = [one_epoch(accelerator, loader)[STEPS_BEFORE:] for _ in range(epoch)]
        batches = iter(loader)
        samples_of(islice(batches, STEPS_BEFORE))
        torch.save((loader.state_dict(), earlier_endings), folder / f"loader-{rank}.pt")
        ending = samples_of(batches)
        assert ending not in earlier_endings, f"two epochs end on {ending}: the loader does not shuffle"
        return ending + one_epoch(accelerator, loader)

    def resumed(folder: Path) -> list[int]:
        state, earlier_endings = torch.load(folder / f"loader-{rank}.pt")
        loader.load_state_dict(state)
        ending = samples_of(loader)[-STEPS_AFTER:]  # starting too early is accelerate-3952
        assert ending not in earlier_endings, (
            f"resumed in epoch {epoch}, it ends on {ending} as epoch {earlier_endings.index(ending)} did"
        )
        return ending + samples_of(loader)

    assert_resume_matches(uninterrupted, resumed)


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    check_resumes_in(0, rank, world_size, rank_device)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check_resumes_in(1, rank, world_size, rank_device)
