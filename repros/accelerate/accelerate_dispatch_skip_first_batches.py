"""A loader that dispatches reads one batch for every rank at each step. For a map-style dataset,
`skip_first_batches` wraps the batch sampler, which is not sharded here, and so skips that many single batches
where it should skip steps. The same samples as an `IterableDataset` are skipped correctly.
"""

from typing import Any

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro_repros._accelerate import start_accelerator
from distrepro_repros.accelerate._resuming import Stream, rest_by_skipping

CASE = Case(
    id="accelerate-dispatch-skip-first-batches",
    package="accelerate",
    title="skip_first_batches skips too little of a dispatched loader",
    kind="silent",
    when="An epoch over a map-style dataset with dispatch_batches=True is resumed with skip_first_batches.",
    harm="On N ranks only one Nth of the finished batches is skipped, and the rest are trained on again.",
    symptom=r"skipped \d+ single batches, not \d+ steps",
    component=["accelerate:Accelerator.skip_first_batches"],
    workaround="Leave dispatch_batches off for a map-style dataset.",
    settings={},
    features=["accelerate", "trainer", "resume"],
    signs=["dispatch_batches"],
    at_fault="accelerate.data_loader:skip_first_batches",
)

BATCH_SIZE, STEPS = 2, 6


def check(accelerator: Any, *, as_stream: bool) -> None:
    ranks = accelerator.num_processes
    samples = list(range(STEPS * ranks * BATCH_SIZE))
    dataset: Any = Stream(len(samples)) if as_stream else samples
    done = ranks  # steps; as a count of single batches, it also leaves no step to be padded
    rest = rest_by_skipping(accelerator, lambda: DataLoader(dataset, batch_size=BATCH_SIZE), done)
    assert rest != samples[done * BATCH_SIZE :], f"skipped {done} single batches, not {done} steps: {rest}"
    expected = samples[done * ranks * BATCH_SIZE :]
    assert rest == expected, f"the rest of the epoch is {rest}, expected {expected}"


def control(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, dispatch_batches=True), as_stream=True)


def trigger(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, dispatch_batches=True), as_stream=False)


def workaround(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, dispatch_batches=False), as_stream=False)
