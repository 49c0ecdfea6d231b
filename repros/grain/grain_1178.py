"""A window shuffle seeds each window with its number. A new iterator has a flag that keeps its first window
from being counted, and `set_state` fills a window without clearing that flag. The restored window is right,
but the next is not counted, so every later window is shuffled as the one before it should have been.
"""

from itertools import islice
from typing import Any

import grain.python as grain

from distrepro.cases import Case

CASE = Case(
    id="grain-1178",
    package="grain",
    title="A window shuffle that is restored into a new iterator goes on in another order",
    link="https://github.com/google/grain/issues/1178",
    kind="silent",
    when="A run whose data goes through a WindowShuffleIterDataset resumes from a checkpoint.",
    harm="A resumed run sees its samples in another order than an unbroken one, and cannot be reproduced.",
    symptom=r"each later window is shuffled as the one before it",
    component=[
        "grain.experimental:WindowShuffleIterDataset",
        "grain.python_experimental:WindowShuffleIterDataset",
    ],
    features=["stateful-loader", "resume"],
    signs=["WindowShuffleIterDataset"],
    at_fault="grain._src.python.dataset.transformations.shuffle:_WindowShuffleDatasetIterator.set_state",
)

WINDOW, WINDOWS, DONE = 8, 3, 3


def check(rank: int, world_size: int, window_shuffle: Any, *, is_new: bool) -> None:
    shard = grain.MapDataset.range(WINDOW * WINDOWS * world_size)[rank::world_size]
    unthreaded = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    dataset = window_shuffle(shard.to_iter_dataset(unthreaded), window_size=WINDOW, seed=7)
    unbroken, saved, restored = list(dataset), iter(dataset), iter(dataset)
    assert sorted(unbroken) == list(shard), f"a whole pass gave {unbroken}"
    list(islice(saved, DONE))
    if not is_new:
        next(restored)
    restored.set_state(saved.get_state())
    got, expected = list(restored), unbroken[DONE:]
    one_behind = unbroken[DONE:WINDOW] + [sample + WINDOW * world_size for sample in unbroken[:-WINDOW]]
    assert one_behind != expected, "the windows all have one order"
    assert got != one_behind, (
        f"each later window is shuffled as the one before it: {got}, expected {expected}"
    )
    assert got == expected, f"after the restore came {got}, expected {expected}"


def control(rank: int, world_size: int, component: Any) -> None:
    check(rank, world_size, component, is_new=False)


def trigger(rank: int, world_size: int, component: Any) -> None:
    check(rank, world_size, component, is_new=True)
