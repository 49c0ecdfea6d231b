"""A loader that dispatches reads one batch for every rank at each step, so accelerate winds its saved
position back by one less than the number of ranks. It does the same to a sharded loader, which reads only its
own batches. Restored from that state, the loader repeats batches that were already trained on.
"""

from itertools import islice
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro.invariants import assert_resume_matches
from distrepro_repros._accelerate import samples_of, start_accelerator

CASE = Case(
    id="accelerate-3952",
    package="accelerate",
    title="A stateful loader resumes too early and repeats batches",
    link="https://github.com/huggingface/accelerate/pull/3952",
    kind="silent",
    when="A run with use_stateful_dataloader resumes from a checkpoint that was saved during an epoch.",
    harm="Each rank trains again on its last batches, one fewer than there are ranks.",
    # Rank 0 starts again at its second sample, which equals the number of ranks, and ends as it should.
    symptom=r"rank 0: got \[[234], (?:\d+, )*(\d+, \d+)\], expected \[\1\]",
    requires=["torchdata>=0.8"],
    settings={},
    features=["accelerate", "stateful-loader", "resume"],
    signs=["use_stateful_dataloader"],
    at_fault="accelerate.data_loader:DataLoaderAdapter.adjust_state_dict_for_prefetch",
)


def check_resumes_after(steps: int, rank: int, world_size: int, device: torch.device) -> None:
    accelerator = start_accelerator(device, use_stateful_dataloader=True)
    loader = accelerator.prepare(DataLoader(list(range((steps + 2) * world_size))))

    def uninterrupted(folder: Path) -> list[int]:
        batches = iter(loader)
        samples_of(islice(batches, steps))
        torch.save(loader.state_dict(), folder / f"loader-{rank}.pt")
        rest, expected = samples_of(batches), [step * world_size + rank for step in (steps, steps + 1)]
        assert rest == expected, f"without a restart the loader ends on {rest}, not {expected}"
        return rest

    def resumed(folder: Path) -> list[int]:
        loader.load_state_dict(torch.load(folder / f"loader-{rank}.pt"))
        return samples_of(loader)

    assert_resume_matches(uninterrupted, resumed)


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    check_resumes_after(0, rank, world_size, rank_device)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check_resumes_after(world_size, rank, world_size, rank_device)
