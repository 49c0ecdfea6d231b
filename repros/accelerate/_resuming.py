"""What the cases on resuming one of accelerate's loaders share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from distrepro_repros._accelerate import samples_of


class Stream(IterableDataset):
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.size))


def gathered(accelerator: Any, batches: Iterable[torch.Tensor]) -> list[int]:
    return samples_of(accelerator.gather(batch) for batch in batches)


def rest_by_state(accelerator: Any, new_loader: Callable[[], DataLoader[int]], steps: int) -> list[int]:
    """What all the ranks get from a new loader, given the state that another had after `steps`."""
    first = accelerator.prepare(new_loader())
    batches = iter(first)
    samples_of(islice(batches, steps))
    state = copy.deepcopy(first.state_dict())
    samples_of(batches)
    second = accelerator.prepare(new_loader())
    second.load_state_dict(state)
    return gathered(accelerator, second)


def rest_by_skipping(accelerator: Any, new_loader: Callable[[], DataLoader[int]], steps: int) -> list[int]:
    return gathered(accelerator, accelerator.skip_first_batches(accelerator.prepare(new_loader()), steps))
