"""A prepared loader's `set_epoch` passes the epoch on to its batch sampler. On several ranks that is the
wrapper which shards the batches, and it has no `set_epoch`. The loader also tries the sampler inside the
wrapped batch sampler, but never the wrapped batch sampler itself. A script that is right on one process
therefore stays in its first epoch on two. Releases before 1.2 pass it to no batch sampler, even on one.
"""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Sampler

from distrepro.cases import Case
from distrepro_repros._accelerate import samples_of, start_accelerator

CASE = Case(
    id="accelerate-batch-sampler-epoch",
    package="accelerate",
    title="set_epoch does not reach a custom batch sampler on several ranks",
    kind="silent",
    when="A prepared loader's batch_sampler has `set_epoch`, and the script leaves calling it to the loader.",
    harm="Every epoch has the first epoch's batches, in the same order.",
    symptom=r"epoch 1 has the batches of epoch 0",
    component=["accelerate.data_loader:DataLoaderShard.set_epoch"],
    workaround="Keep a reference to the batch sampler, and call its `set_epoch` yourself before each epoch.",
    found_by="accelerate",
    settings={},
    features=["accelerate", "trainer", "custom-sampler"],
    signs=["batch_sampler"],
    at_fault="accelerate.data_loader:DataLoaderShard.set_epoch",
)

SAMPLES = list(range(24))  # no padding at 2, 3 or 4 ranks


def order_of(epoch: int) -> list[int]:
    return SAMPLES[epoch:] + SAMPLES[:epoch]


class RotatingBatches(Sampler[list[int]]):
    batch_size, epoch = 2, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        order = order_of(self.epoch)
        return (order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size))

    def __len__(self) -> int:
        return len(SAMPLES) // self.batch_size


def check(device: torch.device, *, tell_the_sampler: bool) -> None:
    accelerator = start_accelerator(device)
    batches = RotatingBatches()
    loader = accelerator.prepare(DataLoader(SAMPLES, batch_sampler=batches))
    for epoch in (0, 1, 5):  # the jump tells a given epoch from a counted one
        loader.set_epoch(epoch)
        if tell_the_sampler:
            batches.set_epoch(epoch)
        seen = samples_of(accelerator.gather(batch) for batch in loader)
        assert epoch == 0 or seen != order_of(0), f"epoch {epoch} has the batches of epoch 0: {seen}"
        assert seen == order_of(epoch), f"epoch {epoch} gave {seen}, expected {order_of(epoch)}"


def control(rank_device: torch.device) -> None:
    check(rank_device, tell_the_sampler=True)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, tell_the_sampler=False)


def workaround(rank_device: torch.device) -> None:
    check(rank_device, tell_the_sampler=True)
