"""For an `IterableDataset`, `skip_first_batches` builds a loader with a count of batches to pass over. Given
a loader that already has such a count, it replaces that count and does not add to it. For a map-style dataset
it wraps the batch sampler once more, and the two skips add up.
"""

from typing import Any

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro_repros._accelerate import start_accelerator
from distrepro_repros.accelerate._resuming import Stream, gathered

CASE = Case(
    id="accelerate-skip-twice-iterable",
    package="accelerate",
    title="A second skip_first_batches on an IterableDataset undoes the first",
    kind="silent",
    when="A loader that skip_first_batches made from an IterableDataset is given to it again.",
    harm="Batches that the first call skipped are trained on again.",
    symptom=r"only the last skip counted",
    component=["accelerate:Accelerator.skip_first_batches"],
    variants={"dispatch_batches": [False, True]},
    workaround="Call skip_first_batches once, on the original loader, with the sum of the counts.",
    settings={},
    features=["accelerate", "streaming", "resume", "unusual-calls"],
    signs=["skip_first_batches"],
    at_fault="accelerate.data_loader:skip_first_batches",
)

STEPS, FIRST, SECOND = 5, 2, 1


def check(accelerator: Any, skips: list[int], *, as_stream: bool) -> None:
    ranks = accelerator.num_processes
    samples = list(range(STEPS * ranks))
    dataset: Any = Stream(len(samples)) if as_stream else samples
    loader = accelerator.prepare(DataLoader(dataset))
    for count in skips:
        loader = accelerator.skip_first_batches(loader, count)
    rest, expected = gathered(accelerator, loader), samples[(FIRST + SECOND) * ranks :]
    assert rest != samples[SECOND * ranks :], f"only the last skip counted: got {rest}, expected {expected}"
    assert rest == expected, f"the skips left {rest}, expected {expected}"


def control(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, dispatch_batches=False), [FIRST, SECOND], as_stream=False)


def trigger(rank_device: torch.device, dispatch_batches: bool) -> None:
    check(start_accelerator(rank_device, dispatch_batches=dispatch_batches), [FIRST, SECOND], as_stream=True)


def workaround(rank_device: torch.device, dispatch_batches: bool) -> None:
    check(start_accelerator(rank_device, dispatch_batches=dispatch_batches), [FIRST + SECOND], as_stream=True)
