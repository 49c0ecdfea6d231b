"""Reads what a dataset holds, in a fork, so that the script's own reading is not disturbed."""

import itertools
import os
import pickle
import random
import signal
import stat
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from distrepro.ranks.worker import processes
from distrepro.ranks.worker.forking import inheritance
from distrepro.ranks.worker.rank import error_text
from distrepro.vetting.notes import Dataset
from distrepro.vetting.observers.hashing import hash_of, row_hashes, unseen

_SECONDS_FOR_ITEMS, _SECONDS_FOR_STREAM, _LONGEST_WAIT = 0.2, 2.0, 20.0
_MOST_ROWS = 200_000
_WRAPPED = ("sampler", "batch_sampler", "dataset")


def survey(number: int, loader: Any, tries_set_epoch: bool) -> Dataset:
    unread = Dataset(number, None, (), isinstance(loader.dataset, IterableDataset))
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(reading)
            _leave_shared_files()
            with open(writing, "wb") as pipe:
                pickle.dump(_read(unread, loader, tries_set_epoch), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            is_ready = processes.is_readable(reading, _LONGEST_WAIT)
            return pickle.load(pipe) if is_ready else replace(unread, problem="it is too slow")
    except EOFError:
        return replace(unread, problem="the process that read it died")
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _leave_shared_files() -> None:
    """What this fork read from a pipe or a socket, the script would miss. Now such a read fails."""
    readable, nowhere = (os.O_RDONLY, os.O_RDWR), os.open(os.devnull, os.O_WRONLY)
    inheritance.reopen_files(inheritance.open_files(*readable))
    for fd in [1, *inheritance.open_files(*readable, kinds=(stat.S_IFIFO, stat.S_IFSOCK))]:
        os.dup2(nowhere, fd)


def _read(unread: Dataset, loader: Any, tries_set_epoch: bool) -> Dataset:
    try:
        if tries_set_epoch:
            return replace(unread, follows_epoch=_follows_epoch(loader, unread.is_stream))
        found = _stream(unread, loader) if unread.is_stream else _items(unread, loader.dataset)
        return replace(found, has_set_epoch=bool(_epoch_setters(loader)))
    except Exception as error:
        return replace(unread, problem=error_text(error)[:300])


def _items(unread: Dataset, dataset: Any) -> Dataset:
    size = len(dataset)
    if not isinstance(dataset, Subset):
        deadline = time.monotonic() + _SECONDS_FOR_ITEMS
        numbers = itertools.takewhile(lambda number: number < 3 or time.monotonic() < deadline, range(size))
        return replace(unread, size=size, rows=[_item(dataset, number) for number in numbers])
    # The parts of a split are told by their indices, which need no loading and no equal transforms.
    indices = list(range(min(size, _MOST_ROWS)))
    while isinstance(dataset, Subset):
        indices, dataset = [int(dataset.indices[number]) for number in indices], dataset.dataset
    whole = hash_of([len(dataset), *(_item(dataset, number) for number in range(min(3, len(dataset))))])
    return replace(unread, size=size, rows=[whole + index for index in indices])


def _item(dataset: Any, number: int) -> int:
    _seed()  # so that a random augmentation is the same wherever the item lies
    item = dataset[number]
    with unseen():
        return hash_of(item)


def _seed() -> None:
    random.seed(0)
    torch.default_generator.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)


def _stream(unread: Dataset, loader: Any) -> Dataset:
    rows: list[int] = []
    batches, deadline = 0, 0.0
    for batches, batch in enumerate(loader._get_iterator(), 1):  # noqa: B007
        deadline = deadline or time.monotonic() + _SECONDS_FOR_STREAM
        with unseen():
            rows += [hash_of(batch)] if loader.batch_sampler is None else row_hashes(batch)
        if time.monotonic() > deadline or len(rows) > _MOST_ROWS // 10:
            return replace(unread, rows=rows)
    return replace(unread, size=len(rows), rows=rows, batches=batches)


def _epoch_setters(loader: Any) -> list[Any]:
    return [part.set_epoch for part in _parts(loader) if hasattr(part, "set_epoch")]


def _follows_epoch(loader: Any, is_stream: bool) -> bool:
    def order(epoch: int) -> int:
        _seed()
        for set_epoch in _epoch_setters(loader):
            set_epoch(epoch)
        return hash_of(list(itertools.islice(loader.dataset if is_stream else loader._index_sampler, 8)))

    return order(1) != order(2)


def _parts(holder: Any, depth: int = 0) -> Iterator[Any]:
    for name in _WRAPPED if depth < 4 else ():
        if (part := getattr(holder, "__dict__", {}).get(name)) is not None:
            yield part
            yield from _parts(part, depth + 1)


def sampler_line(loader: Any) -> str:
    return next((part.made_at for part in _parts(loader) if "made_at" in getattr(part, "__dict__", ())), "")
