"""`dynamic_update_slice` moves an offset back until the update fits. For an update of one row along a sharded
dimension, each shard asks only whether the offset, as given, lies in its own part. Past the end, none writes.
The number is that of XLA's report.
"""

from typing import Any

import jax
import numpy

from distrepro.cases import Case
from distrepro_repros.jax._arrays import split_result

CASE = Case(
    id="jax-49118",
    package="jax",
    title="dynamic_update_slice of one row of a sharded array is lost if the offset must be clamped",
    link="https://github.com/openxla/xla/issues/49118",
    kind="silent",
    when="One row is written along a sharded dimension at an offset outside the array, as into a cache or a "
    "buffer that is full.",
    harm="One device writes the last row and several write nothing, so results depend on the sharding.",
    symptom=r"the update was lost",
    framework="jax",
    workaround="Clamp the offset yourself, with jnp.clip.",
    found_by="jax",
    features=["jax"],
    signs=["dynamic_update_slice", "dynamic_update_slice_in_dim", "dynamic_update_index_in_dim"],
    no_patch="The fault is in the compiler, which Python cannot patch.",
)


def check(rows: int, offset: int, prepare: Any = lambda offset: offset) -> None:
    def write(cache: Any, at: Any) -> Any:
        return jax.lax.dynamic_update_slice(cache, numpy.ones(1, numpy.int32), [prepare(at)])

    got, expected = split_result(write, numpy.zeros(rows, numpy.int32), offset), [0] * (rows - 1) + [1]
    assert any(got), f"the update was lost: got {got}, expected {expected}"
    assert got == expected, f"got {got}, expected {expected}"


def control(world_size: int) -> None:
    check(4 * world_size, offset=4 * world_size - 1)


def trigger(world_size: int) -> None:
    check(4 * world_size, offset=4 * world_size)


def workaround(world_size: int) -> None:
    check(4 * world_size, 4 * world_size, lambda offset: jax.numpy.clip(offset, 0, 4 * world_size - 1))
