"""A loader that dispatches usually reads one batch for every rank at each step, so accelerate winds its saved
position back by one less than the number of ranks. With `split_batches` a step reads a single batch, but the
position is wound back all the same. Dispatching is the default for an `IterableDataset`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro_repros._accelerate import start_accelerator
from distrepro_repros.accelerate._resuming import Stream, rest_by_skipping, rest_by_state

CASE = Case(
    id="accelerate-split-dispatch-resume",
    package="accelerate",
    title="A dispatched stateful loader with split_batches resumes too early",
    kind="silent",
    when="A dispatched loader with use_stateful_dataloader and split_batches is restored during an epoch.",
    harm="The last steps before the checkpoint are trained on again, one fewer than there are ranks.",
    symptom=r"the resumed loader repeats \d+ of the finished steps",
    requires=["torchdata>=0.8"],
    workaround="Turn use_stateful_dataloader off, save the number of steps, and use skip_first_batches.",
    settings={},
    features=["accelerate", "stateful-loader", "resume"],
    signs=["split_batches"],
    at_fault="accelerate.data_loader:DataLoaderAdapter.adjust_state_dict_for_prefetch",
)

STEPS, DONE = 6, 4


def check(accelerator: Any, resume: Callable[..., list[int]]) -> None:
    ranks = accelerator.num_processes  # a step has one sample for each
    samples = list(range(STEPS * ranks))
    batch_size = ranks if accelerator.split_batches else 1
    rest = resume(accelerator, lambda: DataLoader(Stream(len(samples)), batch_size=batch_size), DONE)
    expected, too_early = samples[DONE * ranks :], samples[(DONE - ranks + 1) * ranks :]
    assert rest != too_early, f"the resumed loader repeats {ranks - 1} of the finished steps: {rest}"
    assert rest == expected, f"the rest of the epoch is {rest}, expected {expected}"


def control(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, use_stateful_dataloader=True), rest_by_state)


def trigger(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, use_stateful_dataloader=True, split_batches=True), rest_by_state)


def workaround(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, split_batches=True), rest_by_skipping)
