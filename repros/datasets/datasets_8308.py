"""A stream keeps its position in a dict that its reader updates. Loading a state gives the reader a new dict,
and the stream goes on handing out the old one. Every checkpoint of a resumed run so holds the stream's start.
"""

import itertools
from typing import Any

from datasets import Dataset
from datasets.distributed import split_dataset_by_node

from distrepro.cases import Case

CASE = Case(
    id="datasets-8308",
    package="datasets",
    title="A stream that is resumed a second time starts from its first row",
    link="https://github.com/huggingface/datasets/issues/8308",
    kind="silent",
    when="An IterableDataset loads a state, and a later state_dict of that run is loaded in turn.",
    harm="A job that is restarted twice trains on its first rows again.",
    symptom=r"the last leg began at the first row again",
    features=["streaming", "resume"],
    signs=["load_state_dict", "StatefulDataLoader"],
    at_fault="datasets.iterable_dataset:IterableDataset._prepare_ex_iterable_for_iteration",
)


def check(rank: int, world_size: int, legs: int) -> None:
    read: list[int] = []
    state: Any = None
    for _ in range(legs):
        table = Dataset.from_dict({"id": list(range(20 * world_size))})
        stream = split_dataset_by_node(table.to_iterable_dataset(world_size), rank, world_size)
        if state:
            stream.load_state_dict(state)
        read += [row["id"] - 20 * rank for row in itertools.islice(stream, 3)]
        state = stream.state_dict()
    assert read[-3:] != [0, 1, 2], f"the last leg began at the first row again: {read}"
    assert read == list(range(3 * legs)), f"the rank read its rows {read}"


def control(rank: int, world_size: int) -> None:
    check(rank, world_size, legs=2)


def trigger(rank: int, world_size: int) -> None:
    check(rank, world_size, legs=3)
