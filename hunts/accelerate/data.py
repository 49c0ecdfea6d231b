"""The loaders that the `accelerate` hunt prepares, as a script for one process would write them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import data

from distrepro.hunting.example import Example

_IDS = 1000  # a sample is its id, plus this many times its augmentation
_UNUSED_ROWS = 3


class LoaderSpec:
    """What an example's options come to. One that the others leave without effect is not read."""

    def __init__(self, example: Example) -> None:
        self.ranks, self.resume, self.dataset = example.world_size, example["resume"], example["dataset"]
        self.is_stream = self.dataset != "map"
        self.batching = "batch_size" if self.is_stream else example["batching"]
        # accelerate's docs allow batches of several sizes only where each rank reads its own, unpadded.
        self.is_ragged = self.batching == "ragged"
        self.dispatch = None if self.is_ragged else example["dispatch_batches"]
        self.dispatches = self.is_stream if self.dispatch is None else self.dispatch
        self.splits = self.batching not in ("ragged", "as sampler") and example["split_batches"]
        self.is_even = not self.is_ragged and (self.is_stream or self.dispatches or example["even_batches"])
        self.step_size = example["batch_size"] * self.ranks
        self.batch_size = self.step_size if self.splits else example["batch_size"]
        self.samples = max(1, example["steps"] * self.step_size + example["leftover"])
        self.drops_last = not self.is_ragged and self.samples > self.step_size and example["drop_last"]
        self.order = self._order(example["order"])
        self.rows = self.samples + _UNUSED_ROWS * (self.order == "subset")
        self.is_seedable = not self.is_stream and example["use_seedable_sampler"]
        # skip_first_batches is documented as not for stateful loaders.
        self.is_stateful = self.resume == "state_dict" or (
            self.resume != "skip" and example["use_stateful_dataloader"]
        )
        self.augments = self.is_stateful and example["dataset_state"]

    def _order(self, asked: str) -> str:
        if asked in ("sequential", "by epoch"):
            return asked
        # Randomness that accelerate cannot see is the script's to share among the ranks, and to save.
        if self.batching == "own batch sampler" or (self.is_stream and self.resume not in (None, "skip")):
            return "by epoch"
        return "generator" if self.is_stream else asked

    def known_order(self, epoch: int) -> list[int] | None:
        """None where it is drawn at random."""
        orders = {"sequential": list(range(self.samples)), "by epoch": _shuffled(self.samples, epoch)}
        return orders.get(self.order)


def id_of(sample: int) -> int:
    return sample % _IDS


def samples_in(batch: Any) -> list[int]:
    if isinstance(batch, dict):
        return samples_in(batch["sample"])
    return list(batch.tolist()) if torch.is_tensor(batch) else samples_in(batch[0])


def make_loader(example: Example, spec: LoaderSpec) -> Any:
    source = _Source(example["item"], example.rank * 10 if spec.augments else None)
    # Several workers would each repeat a stream, unless the script divides it among them.
    workers = min(example["num_workers"], 1) if spec.is_stream else example["num_workers"]
    if spec.is_stream and spec.order == "generator":  # a worker's copy of it would start anew in each epoch
        workers = 0
    # A loader that skips has workers of its own, and draws a seed for them that lasting ones would not.
    lasting = bool(workers) and spec.resume != "skip" and not spec.is_stream and example["persistent_workers"]
    # On every platform: a spawned worker could not import these datasets, and would take seconds to start.
    start = "fork" if workers else None
    common = {"num_workers": workers, "persistent_workers": lasting, "multiprocessing_context": start}
    batches = {"batch_size": spec.batch_size, "drop_last": spec.drops_last}
    if spec.is_stream:
        return data.DataLoader(_stream(spec, source), **batches, **common)
    rows = (_RowsWithState if spec.augments else _Rows)(spec.rows, source)
    generator = torch.Generator().manual_seed(3) if spec.order == "generator" else None
    if spec.batching == "batch_size" and spec.order in ("shuffle", "generator"):
        return data.DataLoader(rows, shuffle=True, generator=generator, **batches, **common)
    sampler = _sampler(spec, rows, generator)
    if spec.batching == "batch_size":
        return data.DataLoader(rows, sampler=sampler, **batches, **common)
    if spec.batching == "as sampler":
        return data.DataLoader(rows, sampler=data.BatchSampler(sampler, **batches), batch_size=None, **common)
    kinds = {"batch_sampler": data.BatchSampler, "own batch sampler": _OwnBatches, "ragged": _RaggedBatches}
    return data.DataLoader(rows, batch_sampler=kinds[spec.batching](sampler, **batches), **common)


def _sampler(spec: LoaderSpec, rows: Any, generator: Any) -> Any:
    if spec.order == "sequential":
        return data.SequentialSampler(rows)
    if spec.order == "by epoch":
        return _EpochSampler(spec.samples)
    if spec.order == "subset":
        return data.SubsetRandomSampler(range(spec.samples))
    return data.RandomSampler(rows, generator=generator)


def _stream(spec: LoaderSpec, source: "_Source") -> Any:
    is_sized = spec.dataset == "sized stream"
    traits = {_Sized: is_sized, _WithEpoch: spec.order == "by epoch", _WithPosition: spec.augments}
    kind = type("Stream", (*(trait for trait, has in traits.items() if has), _Stream), {})
    return kind(spec, source)


def _shuffled(size: int, seed: int) -> list[int]:
    return list(torch.randperm(size, generator=torch.Generator().manual_seed(seed)).tolist())


class _Source:
    """Makes items. With a `count`, each gets the next number, as from a rank's own random augmentation."""

    def __init__(self, form: str, count: int | None) -> None:
        self.form, self.count = form, count

    def item(self, index: int) -> Any:
        if self.count is not None:
            self.count += 1
        sample = index + _IDS * (self.count or 0)
        if self.form == "number":
            return sample
        features = torch.full((2,), float(index))
        return {"features": features, "sample": sample} if self.form == "dict" else (sample, features)


class _Rows:
    def __init__(self, size: int, source: _Source) -> None:
        self.size, self.source = size, source

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int | Sequence[int]) -> Any:
        if isinstance(index, int):
            return self.source.item(index)
        return data.default_collate([self.source.item(each) for each in index])


class _RowsWithState(_Rows):
    def state_dict(self) -> dict[str, Any]:
        return {"count": self.source.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.count = state["count"]


class _Stream(data.IterableDataset):
    def __init__(self, spec: LoaderSpec, source: _Source) -> None:
        self.spec, self.source = spec, source
        self.epoch = self.position = self.start = 0
        if spec.order == "generator":
            self.generator = torch.Generator().manual_seed(torch.initial_seed())

    def __iter__(self) -> Iterator[Any]:
        order = self.spec.known_order(self.epoch)
        order = order or torch.randperm(self.spec.samples, generator=self.generator).tolist()
        self.position, self.start = self.start, 0
        for index in order[self.position :]:
            self.position += 1
            yield self.source.item(index)
        self.position = 0


class _Sized(_Stream):
    def __len__(self) -> int:
        return int(self.spec.samples)


class _WithEpoch(_Stream):
    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class _WithPosition(_Stream):
    def state_dict(self) -> dict[str, Any]:
        return {"count": self.source.count, "position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.count, self.start = state["count"], state["position"]


class _EpochSampler:
    def __init__(self, size: int) -> None:
        self.size, self.epoch = size, 0

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        return iter(_shuffled(self.size, self.epoch))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class _OwnBatches:
    """No subclass of torch's. It keeps its sampler to itself, and passes the epoch on."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.batch_size, self.drop_last = batch_size, drop_last
        self._batches = data.BatchSampler(sampler, batch_size, drop_last)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        yield from self._batches

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self._batches.sampler, _EpochSampler):
            self._batches.sampler.set_epoch(epoch)


class _RaggedBatches:
    """Every other batch is one sample longer."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self._starts = sampler, [0]
        while self._starts[-1] < len(sampler):
            self._starts.append(self._starts[-1] + batch_size + len(self._starts) % 2)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __iter__(self) -> Iterator[list[int]]:
        order = list(self.sampler)
        yield from (order[start:end] for start, end in zip(self._starts, self._starts[1:], strict=False))
