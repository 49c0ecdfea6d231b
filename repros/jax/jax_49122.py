"""`dynamic_slice` moves an offset back until the window fits. When the compiler splits a slice along the
sharded dimension, it adds each shard's place to the offset before that, and each shard's part is then moved
back by itself. Past the end, the shards get the same elements. The number is that of XLA's report.
"""

from typing import Any

import jax
import numpy

from distrepro.cases import Case
from distrepro_repros.jax._arrays import split_result

CASE = Case(
    id="jax-49122",
    package="jax",
    title="dynamic_slice of a sharded array with a clamped offset gives the shards the same elements",
    link="https://github.com/openxla/xla/issues/49122",
    kind="silent",
    when="dynamic_slice cuts along a sharded dimension, its result is sharded too, and the offset is so "
    "large that it must be clamped, as for the last window of a sequence.",
    harm="The window repeats some elements and lacks others.",
    symptom=r"the window repeats elements",
    framework="jax",
    workaround="Clamp the offset yourself, with jnp.clip.",
    features=["jax"],
    signs=["dynamic_slice", "dynamic_slice_in_dim"],
    no_patch="The fault is in the compiler, which Python cannot patch.",
)


def check(shards: int, offset: int, prepare: Any = lambda offset: offset) -> None:
    tokens, width = numpy.arange(5 * shards), 4 * shards
    got = split_result(lambda x, at: jax.lax.dynamic_slice(x, [prepare(at)], [width]), tokens, offset)
    expected = tokens[-width:].tolist()
    assert len(set(got)) == width, f"the window repeats elements: {got}, expected {expected}"
    assert got == expected, f"the window is {got}, expected {expected}"


def control(world_size: int) -> None:
    check(world_size, offset=world_size)


def trigger(world_size: int) -> None:
    check(world_size, offset=5 * world_size - 1)


def workaround(world_size: int) -> None:
    check(world_size, 5 * world_size - 1, lambda offset: jax.numpy.clip(offset, 0, world_size))
