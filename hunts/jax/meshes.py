"""Meshes, arrays on them, and the comparison of a rank's shards with the whole."""

from typing import Any

import jax
import numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distrepro_hunts.common.releases import offered

AXES = ("ranks", "devices")


def mesh_of(order: str, is_explicit: bool = False) -> Any:
    devices = numpy.array(jax.devices()).reshape(jax.process_count(), -1)
    orders = {"as listed": devices, "reversed": devices[::-1, ::-1], "transposed": devices.T}
    if is_explicit:
        return Mesh(orders[order], AXES, axis_types=(offered(jax.sharding, "AxisType").Explicit,) * 2)
    return Mesh(orders[order], AXES)


def specs_for(shape: tuple[int, ...], mesh: Any) -> list[Any]:
    """The ways to split an array evenly. The first splits its first dimension over all devices, if it can."""
    first, second = AXES
    ways: list[tuple[Any, ...]] = [(AXES,), (None, AXES), (first, second), (second, first)]
    ways += [(first,), (None, second), ((second, first),), ()]

    def fits(way: tuple[Any, ...]) -> bool:
        groups = [[] if part is None else [part] if isinstance(part, str) else part for part in way]
        counts = [numpy.prod([mesh.shape[name] for name in group]) for group in groups]
        return len(way) <= len(shape) and all(size % n == 0 for size, n in zip(shape, counts, strict=False))

    return [PartitionSpec(*way) for way in ways if fits(way)]


def placed(value: Any, mesh: Any, spec: Any) -> Any:
    return jax.make_array_from_callback(value.shape, NamedSharding(mesh, spec), lambda index: value[index])


def difference(got: Any, expected: Any) -> str:
    """Of the shards that this rank holds."""
    expected = numpy.asarray(expected)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"it is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    scale = numpy.abs(numpy.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max(initial=0)
    for shard in got.addressable_shards:
        here, right = numpy.asarray(shard.data, float), expected[shard.index].astype(float)
        if (wrong := ~numpy.isclose(here, right, rtol=0, atol=1e-4 * scale + 1e-6, equal_nan=True)).any():
            return f"it has {here[wrong][0]:.6g} for {right[wrong][0]:.6g}"
    return ""
