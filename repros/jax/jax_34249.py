"""Inside `shard_map`, `psum` becomes a primitive that marks its result as the same on every device. That
primitive lost its `axis_index_groups` parameter while the rule that batches it still passed one. So a
function that works on one example fails under `vmap`.
"""

from typing import Any

import jax
import numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distrepro.cases import Case

CASE = Case(
    id="jax-34249",
    package="jax",
    title="vmap of a shard_map that calls psum raises TypeError",
    link="https://github.com/jax-ml/jax/issues/34249",
    kind="crash",
    when="vmap is applied to a shard_map that calls psum, with check_vma on as by default.",
    harm="The function cannot be traced: it raises TypeError.",
    symptom=r"TypeError: _psum_invariant\w*\(\) got an unexpected keyword argument 'axis_index_groups'",
    component=["jax:shard_map", "jax.experimental.shard_map:shard_map"],
    framework="jax",
    devices=2,
    features=["jax", "collectives"],
    signs=["shard_map"],
)


def check_sum_of_blocks(shard_map: Any, batched: bool) -> None:
    mesh = Mesh(numpy.array(jax.devices()), ("data",))
    sum_of_blocks = shard_map(
        lambda block: jax.lax.psum(block, "data"),
        mesh=mesh,
        in_specs=PartitionSpec("data"),
        out_specs=PartitionSpec(None),
    )
    blocks = numpy.arange(3 * mesh.size * 2, dtype=numpy.float32).reshape(3, mesh.size, 2)
    if batched:
        function, spec = jax.vmap(sum_of_blocks), PartitionSpec(None, "data")
    else:
        function, spec, blocks = sum_of_blocks, PartitionSpec("data"), blocks[0]
    whole = blocks.reshape(*blocks.shape[:-2], -1)
    sharded = jax.make_array_from_callback(whole.shape, NamedSharding(mesh, spec), whole.__getitem__)
    got, expected = numpy.asarray(function(sharded)).tolist(), blocks.sum(axis=-2).tolist()
    assert got == expected, f"psum gave {got}, expected {expected}"


def control(component: Any) -> None:
    check_sum_of_blocks(component, batched=False)


def trigger(component: Any) -> None:
    check_sum_of_blocks(component, batched=True)
