"""With `dispatch_batches=False`, each rank reads its own shard of an `IterableDataset`, and the last batch is
padded with samples from the start. `gather_for_metrics` should cut that padding off when the dataset has a
length. But the loader takes its batch size from one rank's sampler and its length from the padded shard, so
it finds nothing to cut. A map-style dataset of the same samples is gathered correctly.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from distrepro.cases import Case
from distrepro_repros._accelerate import gathered_for_metrics, start_accelerator

CASE = Case(
    id="accelerate-4359",
    package="accelerate",
    title="gather_for_metrics keeps the padding of a sized IterableDataset",
    link="https://github.com/huggingface/accelerate/issues/4359",
    kind="silent",
    when="gather_for_metrics evaluates an IterableDataset that has a length, with dispatch_batches=False, "
    "and the last batch is short.",
    harm="Metrics count the first samples twice.",
    symptom=r"gathered \[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1[\d, ]*\] from the stream",
    component=["accelerate:Accelerator.gather_for_metrics"],
    variants={"split_batches": [False, True]},
    settings={},
    features=["accelerate", "trainer", "streaming", "metrics"],
    signs=["dispatch_batches"],
    at_fault="accelerate.data_loader:DataLoaderShard.total_batch_size",
)

SAMPLES = list(range(10))


class Stream(IterableDataset):
    def __iter__(self) -> Iterator[int]:
        return iter(SAMPLES)

    def __len__(self) -> int:
        return len(SAMPLES)


def check_gathers_once(accelerator: Any, dataset: Any, name: str) -> Any:
    # At 2, 3 and 4 ranks, split or not, the global batch does not divide 10.
    loader = accelerator.prepare(DataLoader(dataset, batch_size=2 * accelerator.num_processes))
    gathered = gathered_for_metrics(accelerator, loader)
    assert gathered == SAMPLES, f"gathered {gathered} from the {name}, expected {SAMPLES}"
    return loader


def sizes_of(loader: Any) -> dict[str, int | None]:
    return {name: getattr(loader, name, None) for name in ("total_batch_size", "remainder")}


def control(rank_device: torch.device, split_batches: bool) -> None:
    accelerator = start_accelerator(rank_device, dispatch_batches=False, split_batches=split_batches)
    check_gathers_once(accelerator, SAMPLES, "list")


def trigger(rank_device: torch.device, split_batches: bool) -> None:
    accelerator = start_accelerator(rank_device, dispatch_batches=False, split_batches=split_batches)
    # The stream goes first, since early releases would reuse the list's remainder for it.
    sizes = sizes_of(check_gathers_once(accelerator, Stream(), "stream"))
    expected = sizes_of(check_gathers_once(accelerator, SAMPLES, "list"))
    assert sizes == expected, f"the stream's loader has {sizes}, but the list's has {expected}"
