"""On several ranks, `prepare` wraps a loader's batch sampler in one that shards it. The loader's `set_epoch`
looks for the sampler on that wrapper, finds none, and returns without a word. A sampler that takes its order
from the epoch therefore stays in the first.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Sampler

from distrepro.cases import Case
from distrepro_repros._accelerate import samples_of, start_accelerator

CASE = Case(
    id="accelerate-3556",
    package="accelerate",
    title="set_epoch does not reach a custom sampler on several ranks",
    link="https://github.com/huggingface/accelerate/pull/3556",
    kind="silent",
    when="A prepared loader's sampler has `set_epoch`, and the script leaves calling it to the loader.",
    harm="Every epoch has the first epoch's order. A sampler that draws a subset never draws another.",
    symptom=r"epoch 1 gave \[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11\], expected \[1, ",
    component=["accelerate.data_loader:DataLoaderShard.set_epoch"],
    settings={},
    features=["accelerate", "trainer", "custom-sampler"],
    signs=["set_epoch"],
    at_fault="accelerate.data_loader:DataLoaderShard.set_epoch",
)

SAMPLES = 12  # no padding at 2, 3 or 4 ranks


def order_of(epoch: int) -> list[int]:
    return [(position + epoch) % SAMPLES for position in range(SAMPLES)]


class RotatingSampler(Sampler[int]):
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        return iter(order_of(self.epoch))

    def __len__(self) -> int:
        return SAMPLES


def check(device: torch.device, *, tell_the_sampler: bool) -> None:
    accelerator = start_accelerator(device)
    sampler = RotatingSampler()
    loader = accelerator.prepare(DataLoader(list(range(SAMPLES)), sampler=sampler))
    for epoch in (0, 1, 5):  # the jump tells a given epoch from a counted one
        loader.set_epoch(epoch)
        if tell_the_sampler:
            sampler.set_epoch(epoch)
        seen = samples_of(accelerator.gather(batch) for batch in loader)
        assert seen == order_of(epoch), f"epoch {epoch} gave {seen}, expected {order_of(epoch)}"


def control(rank_device: torch.device) -> None:
    check(rank_device, tell_the_sampler=True)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, tell_the_sampler=False)
