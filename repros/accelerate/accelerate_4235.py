"""`skip_first_batches` puts a sampler of its own around the one that shards the batches. The loader then
cannot work out its global batch size, so it does not know how much of the last batch is padding, and
`gather_for_metrics` returns all of it.
"""

from typing import Any

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro_repros._accelerate import gathered_for_metrics, start_accelerator

CASE = Case(
    id="accelerate-4235",
    package="accelerate",
    title="gather_for_metrics keeps the padding after skip_first_batches",
    link="https://github.com/huggingface/accelerate/pull/4235",
    kind="silent",
    when="A resumed epoch, made with skip_first_batches, is scored with gather_for_metrics, and its last "
    "batch is short.",
    harm="Metrics of a resumed epoch include samples from its skipped start.",
    symptom=r"gathered \[([\d, ]+), 0, 1, 2, 3[\d, ]*\], expected \[\1\]",
    component=["accelerate:Accelerator.skip_first_batches"],
    settings={},
    features=["accelerate", "resume", "metrics"],
    signs=["skip_first_batches"],
    at_fault="accelerate.data_loader:DataLoaderShard.total_batch_size",
)

BATCH_SIZE = 3


def prepare_loader(accelerator: Any) -> Any:
    size = 2 * BATCH_SIZE * accelerator.num_processes + 2
    return accelerator.prepare(DataLoader(list(range(size)), batch_size=BATCH_SIZE))


def check_gathers_from(first: int, accelerator: Any, loader: Any) -> None:
    gathered, expected = gathered_for_metrics(accelerator, loader), loader.dataset[first:]
    assert gathered == expected, f"gathered {gathered}, expected {expected}"


def control(rank_device: torch.device) -> None:
    accelerator = start_accelerator(rank_device)
    check_gathers_from(0, accelerator, prepare_loader(accelerator))


def trigger(rank_device: torch.device, world_size: int) -> None:
    accelerator = start_accelerator(rank_device)
    rest = accelerator.skip_first_batches(prepare_loader(accelerator), 1)
    check_gathers_from(BATCH_SIZE * world_size, accelerator, rest)
