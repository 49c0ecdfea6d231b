"""Runs a function on an array whose rows are split over all devices, or on one that every device has."""

from typing import Any

import jax
import numpy
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def split_result(function: Any, values: Any, *more: Any, splits_input: bool = True) -> Any:
    """The result is split too, and comes back as a list."""
    mesh = Mesh(numpy.array(jax.devices()), ("data",))
    split, whole = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    held = jax.make_array_from_callback(values.shape, split if splits_input else whole, values.__getitem__)
    return process_allgather(jax.jit(function, out_shardings=split)(held, *more), tiled=True).tolist()
