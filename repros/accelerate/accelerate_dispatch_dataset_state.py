"""A loader that dispatches reads the next step ahead, one batch for every rank, and keeps the state from just
before the last of those reads. It then winds the loader's counters back. A dataset that saves its own
position is restored from that position and not from the counters, so the batches that were read ahead are
lost. Dispatching is the default for an `IterableDataset`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro_repros._accelerate import start_accelerator
from distrepro_repros.accelerate._resuming import Stream, rest_by_skipping, rest_by_state

CASE = Case(
    id="accelerate-dispatch-dataset-state",
    package="accelerate",
    title="A dispatched dataset with its own state loses samples on resuming",
    kind="silent",
    when="A dispatched IterableDataset with a state_dict is restored through use_stateful_dataloader.",
    harm="Each resume loses batches that were never trained on, one fewer than there are ranks.",
    symptom=r"the resumed loader lost what was read ahead",
    requires=["torchdata>=0.8"],
    workaround="Turn use_stateful_dataloader off, save the number of steps, and use skip_first_batches.",
    found_by="accelerate",
    settings={},
    features=["accelerate", "stateful-loader", "streaming", "resume"],
    signs=["use_stateful_dataloader"],
    at_fault="accelerate.data_loader:DataLoaderDispatcher._fetch_batches",
)

STEPS, DONE = 5, 2


class ResumableStream(Stream):
    position = 0

    def __iter__(self) -> Iterator[int]:
        while self.position < self.size:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def check(accelerator: Any, stream: type[Stream], resume: Callable[..., list[int]]) -> None:
    ranks = accelerator.num_processes
    batch_size = ranks  # so that a short last step needs no padding
    samples = list(range(STEPS * ranks * batch_size))
    rest = resume(accelerator, lambda: DataLoader(stream(len(samples)), batch_size=batch_size), DONE)
    expected = samples[DONE * ranks * batch_size :]
    assert rest != expected[(ranks - 1) * batch_size :], (
        f"the resumed loader lost what was read ahead: got {rest}, expected {expected}"
    )
    assert rest == expected, f"the rest of the epoch is {rest}, expected {expected}"


def control(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, use_stateful_dataloader=True), Stream, rest_by_state)


def trigger(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device, use_stateful_dataloader=True), ResumableStream, rest_by_state)


def workaround(rank_device: torch.device) -> None:
    check(start_accelerator(rank_device), ResumableStream, rest_by_skipping)
