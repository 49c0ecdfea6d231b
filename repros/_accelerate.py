"""What the accelerate cases share."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import accelerate
import torch

from distrepro.cases import NotOffered


def start_accelerator(device: torch.device, **loader_options: Any) -> Any:
    """An `Accelerator` over all ranks. Early releases take the loader options themselves."""
    configuration = getattr(accelerate.utils, "DataLoaderConfiguration", None)
    offered = inspect.signature(configuration or accelerate.Accelerator).parameters
    if missing := [name for name in loader_options if name not in offered]:
        raise NotOffered(f"this release has no {', '.join(missing)}")
    options = {"dataloader_config": configuration(**loader_options)} if configuration else loader_options
    accelerator = accelerate.Accelerator(cpu=device.type == "cpu", **options)
    joined, world_size = accelerator.num_processes, torch.distributed.get_world_size()
    assert joined == world_size, f"accelerate sees {joined} of {world_size} processes"
    return accelerator


def samples_of(batches: Iterable[torch.Tensor]) -> list[int]:
    return [sample for batch in batches for sample in batch.tolist()]


def one_epoch(accelerator: Any, loader: Any) -> list[int]:
    """This rank's samples, from a pass in which the ranks together must see each sample once."""
    samples = samples_of(loader)
    together = accelerator.gather(torch.tensor(samples, device=accelerator.device)).tolist()
    assert sorted(together) == loader.dataset, f"an epoch gave the ranks {together}"
    return samples


def gathered_for_metrics(accelerator: Any, loader: Any) -> list[int]:
    return samples_of(accelerator.gather_for_metrics(batch) for batch in loader)
