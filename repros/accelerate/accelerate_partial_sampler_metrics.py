"""`gather_for_metrics` cuts the last step down to the samples that are not padding. The loader works that
number out from the length of the dataset, although it is the sampler that decides how many samples an epoch
has. With a sampler over part of the dataset, such as a validation split, the cut falls in the wrong place.
"""

from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from distrepro.cases import Case
from distrepro_repros._accelerate import gathered_for_metrics, start_accelerator

CASE = Case(
    id="accelerate-partial-sampler-metrics",
    package="accelerate",
    title="gather_for_metrics cuts off real samples when the sampler covers part of the dataset",
    kind="silent",
    when="A prepared loader's sampler, such as a SubsetRandomSampler, has another length than its dataset.",
    harm="Metrics leave out samples of the last step, or count its padding.",
    symptom=r"the last step was cut to the dataset's remainder",
    component=["accelerate:Accelerator.gather_for_metrics"],
    workaround="Choose the samples with `torch.utils.data.Subset`, not with a sampler.",
    found_by="accelerate",
    settings={},
    features=["accelerate", "trainer", "custom-sampler", "metrics"],
    at_fault="accelerate.data_loader:DataLoaderStateMixin.begin",
)

BATCH_SIZE = 2


def check(device: torch.device, *, chosen_by: str) -> None:
    accelerator = start_accelerator(device)
    step = BATCH_SIZE * accelerator.num_processes
    dataset: Any = list(range(4 * step + 1))  # a pass over all of it would end on one sample
    chosen = dataset[: 2 * step - 1]  # this one ends on a step that is one sample short
    loaders = {
        "sampler": DataLoader(dataset, batch_size=BATCH_SIZE, sampler=chosen),
        "subset": DataLoader(Subset(dataset, chosen), batch_size=BATCH_SIZE),
        "sampler of all": DataLoader(chosen, batch_size=BATCH_SIZE, sampler=chosen),
    }
    got = gathered_for_metrics(accelerator, accelerator.prepare(loaders[chosen_by]))
    assert got != chosen[: step + 1], f"the last step was cut to the dataset's remainder: {got}, not {chosen}"
    assert got == chosen, f"gathered {got}, expected {chosen}"


def control(rank_device: torch.device) -> None:
    check(rank_device, chosen_by="sampler of all")


def trigger(rank_device: torch.device) -> None:
    check(rank_device, chosen_by="sampler")


def workaround(rank_device: torch.device) -> None:
    check(rank_device, chosen_by="subset")
