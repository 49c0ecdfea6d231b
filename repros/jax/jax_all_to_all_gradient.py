"""Without `tiled`, `all_to_all` adds an axis before its primitive and drops one after it. The rule for the
primitive's gradient calls the whole function, so that the axis is added and dropped a second time, and the
gradient has its axes in the wrong order.

Related: https://github.com/jax-ml/jax/issues/15982
"""

from typing import Any

import jax
import numpy
from jax.sharding import Mesh, PartitionSpec

from distrepro.cases import Case
from distrepro_repros.jax._arrays import split_result

CASE = Case(
    id="jax-all-to-all-gradient",
    package="jax",
    title="The gradient of all_to_all fails unless it is tiled",
    kind="crash",
    when="A gradient is taken through lax.all_to_all in a shard_map, with tiled=False as by default, and "
    "with a split_axis that is not its concat_axis.",
    harm="The backward pass cannot be traced. Early releases give a gradient of the wrong shape.",
    symptom=r"[Ee]xpected cotangent type|the gradient has another shape",
    component=["jax:shard_map", "jax.experimental.shard_map:shard_map"],
    framework="jax",
    workaround="Pass tiled=True, and reshape the result.",
    found_by="jax",
    features=["jax", "collectives"],
    signs=["all_to_all"],
    at_fault="jax._src.lax.parallel:_all_to_all_transpose_rule",
)


def check(shard_map: Any, concat_axis: int, tiled: bool) -> None:
    def exchange(block: Any) -> Any:
        return jax.lax.all_to_all(block, "data", 0, concat_axis, tiled=tiled)

    mesh, spec = Mesh(numpy.array(jax.devices()), ("data",)), PartitionSpec("data")
    mapped = shard_map(exchange, mesh=mesh, in_specs=spec, out_specs=spec)
    values = numpy.arange(5.0 * mesh.size**2, dtype=numpy.float32).reshape(-1, 5)
    got = split_result(jax.grad(lambda x: (mapped(x) ** 2).sum() / 2), values)
    assert numpy.shape(got) == values.shape, f"the gradient has another shape: {numpy.shape(got)}"
    assert got == values.tolist(), f"the gradient is {got}, expected {values.tolist()}"


def control(component: Any) -> None:
    check(component, concat_axis=0, tiled=False)


def trigger(component: Any) -> None:
    check(component, concat_axis=1, tiled=False)


def workaround(component: Any) -> None:
    check(component, concat_axis=1, tiled=True)
