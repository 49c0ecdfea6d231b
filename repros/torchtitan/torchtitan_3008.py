"""At the end of a stream, the text dataset starts it again as a new epoch. A new stream is in epoch 0, and
ignores a saved position that belongs to another epoch. The dataset does not set the epoch before it loads.
"""

import copy
import itertools
import sys
import types
from typing import Any

import datasets

from distrepro.cases import Case

CASE = Case(
    id="torchtitan-3008",
    package="torchtitan",
    title="A streamed text dataset that is resumed after its first pass starts from the beginning",
    link="https://github.com/pytorch/torchtitan/pull/3008",
    kind="silent",
    when="A run on a streamed dataset has gone through it once, and resumes from a later checkpoint.",
    harm="The rows before the checkpoint are trained on again.",
    symptom=r"the resumed stream began again",
    requires=["datasets", "tokenizers", "torchdata"],
    component=[
        "torchtitan.hf_datasets.text_datasets:HuggingFaceTextDataset",
        "torchtitan.datasets.hf_datasets:HuggingFaceDataset",
    ],
    features=["streaming", "resume"],
    at_fault="torchtitan.hf_datasets.text_datasets:HuggingFaceTextDataset.load_state_dict",
)

ROWS = 8  # for each rank


def check(kind: Any, rank: int, world_size: int, steps: int) -> None:
    table, module = (
        datasets.Dataset.from_dict({"id": list(range(ROWS * world_size))}),
        sys.modules[kind.__module__],
    )
    stream = table.to_iterable_dataset(world_size)
    module.DATASETS["ids"] = module.DatasetConfig("", lambda _: copy.copy(stream), lambda row: row["id"])
    tokenizer = types.SimpleNamespace(encode=lambda number, **_: [number] * 3)  # a row makes one sample
    first, second, new = (kind("ids", None, tokenizer, 2, rank, world_size, infinite=True) for _ in range(3))

    def take(reader: Any, count: int) -> list[int]:
        return [int(labels[0]) for _, labels in itertools.islice(reader, count)]

    take(unbroken := iter(first), steps)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    got, expected = take(second, 3), take(unbroken, 3)
    assert got != take(new, 3), f"the resumed stream began again: got {got}, expected {expected}"
    assert got == expected, f"the resumed stream gave {got}, expected {expected}"


def control(component: Any, rank: int, world_size: int) -> None:
    check(component, rank, world_size, steps=3)


def trigger(component: Any, rank: int, world_size: int) -> None:
    check(component, rank, world_size, steps=ROWS + 3)
