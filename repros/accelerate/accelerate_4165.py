"""In `save_state`, every rank writes its stateful loader's state to the same file. The last one to write
wins, and `load_state` gives its state to all. Whatever differed by rank, such as a position in a stream or
the state of an augmentation, is lost.
"""

from itertools import islice
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from distrepro.cases import Case
from distrepro.invariants import assert_resume_matches
from distrepro_repros._accelerate import samples_of, start_accelerator

CASE = Case(
    id="accelerate-4165",
    package="accelerate",
    title="save_state keeps only one rank's loader state",
    link="https://github.com/huggingface/accelerate/pull/4165",
    kind="silent",
    when="A run with use_stateful_dataloader resumes through save_state and load_state, and its dataset's "
    "state differs by rank, as a stream's does.",
    harm="After load_state, all ranks continue from one rank's dataset state.",
    # Which rank wins varies. Some rank counts on correctly, but in another rank's thousands.
    symptom=r"got \[(\d)005, (?:\1)006\], expected \[(?!\1)\d005, \d006\]",
    requires=["torchdata>=0.8"],
    settings={},
    features=["accelerate", "stateful-loader", "resume"],
    signs=["use_stateful_dataloader"],
    at_fault="accelerate.checkpointing:save_accelerator_state",
)

STEPS_BEFORE, STEPS_AFTER = 4, 2


class Counting(Dataset):
    """Yields a running count, which is its state."""

    def __init__(self, size: int, count: int) -> None:
        self.size, self.count = size, count

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        self.count += 1
        return self.count

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.count = state["count"]


def check_resumes_counting(start: int, world_size: int, device: torch.device) -> None:
    accelerator = start_accelerator(device, use_stateful_dataloader=True)
    loader = accelerator.prepare(DataLoader(Counting((STEPS_BEFORE + STEPS_AFTER) * world_size, start)))

    def uninterrupted(folder: Path) -> list[int]:
        batches = iter(loader)
        samples_of(islice(batches, STEPS_BEFORE))
        accelerator.save_state(str(folder))
        rest, expected = samples_of(batches), [start + STEPS_BEFORE + 1 + step for step in range(STEPS_AFTER)]
        assert rest == expected, f"without a restart the count goes on with {rest}, not {expected}"
        return rest

    def resumed(folder: Path) -> list[int]:
        accelerator.load_state(str(folder))
        return samples_of(loader)[:STEPS_AFTER]  # yielding too many batches is accelerate-3952

    assert_resume_matches(uninterrupted, resumed)


def control(world_size: int, rank_device: torch.device) -> None:
    check_resumes_counting(1000, world_size, rank_device)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check_resumes_counting(1000 * (rank + 1), world_size, rank_device)
