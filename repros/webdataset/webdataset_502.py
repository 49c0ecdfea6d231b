"""Given no seed, `WebDataset` draws one when it is built, and hands it to the stage that shuffles the shards.
That stage makes a new generator from the seed for every pass, so every pass has the same order.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import webdataset

from distrepro.cases import Case

CASE = Case(
    id="webdataset-502",
    package="webdataset",
    title="shardshuffle without a seed gives the same order in every epoch",
    link="https://github.com/webdataset/webdataset/pull/502",
    kind="silent",
    when="A WebDataset with shardshuffle, and no seed, detshuffle or resampling, is read more than once.",
    harm="Every epoch reads the shards in one order, so epochs that are cut short miss the same ones.",
    symptom=r"all 3 epochs read the shards in the shuffled order",
    workaround="Build the WebDataset anew for each epoch.",
    features=["streaming"],
    signs=["shardshuffle"],
    at_fault="webdataset.compat:WebDataset.__init__",
)

EPOCHS, SHARDS_PER_RANK = 3, 16  # too many for the orders to agree by chance


def write_shards(folder: Path, rank: int, world_size: int) -> list[str]:
    """Each rank writes a copy of its own. A shard has one sample, whose key is the shard's number."""
    paths = [str(folder / f"{rank}-{number}.tar") for number in range(SHARDS_PER_RANK * world_size)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            writer.write({"__key__": str(number), "txt": "sample"})
    return paths


def shuffled(shards: list[str]) -> Any:
    return webdataset.WebDataset(shards, shardshuffle=100, nodesplitter=webdataset.split_by_node)


def check(epochs: Iterable[Any], rank: int, world_size: int) -> None:
    orders = [[int(sample["__key__"]) for sample in dataset] for dataset in epochs]
    own = list(range(rank, SHARDS_PER_RANK * world_size, world_size))
    for order in orders:
        assert sorted(order) == own, f"an epoch read the shards {order}, expected each of {own}"
        assert order != own, "the shards are not shuffled at all"
    assert orders != [orders[0]] * EPOCHS, (
        f"all {EPOCHS} epochs read the shards in the shuffled order {orders[0]}"
    )


def control(rank: int, world_size: int, shared_tmp_path: Path) -> None:
    shards = write_shards(shared_tmp_path, rank, world_size)
    check((shuffled(shards) for _ in range(EPOCHS)), rank, world_size)


def trigger(rank: int, world_size: int, shared_tmp_path: Path) -> None:
    dataset = shuffled(write_shards(shared_tmp_path, rank, world_size))
    check([dataset] * EPOCHS, rank, world_size)


def workaround(rank: int, world_size: int, shared_tmp_path: Path) -> None:
    shards = write_shards(shared_tmp_path, rank, world_size)
    check((shuffled(shards) for _ in range(EPOCHS)), rank, world_size)
