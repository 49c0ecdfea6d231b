"""The jax-34249 fix, on a release with the bug."""

import jax
import numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import distrepro_fixes

ROWS = numpy.arange(48.0, dtype=numpy.float32).reshape(2, 3, 8)


def total_and_rows():
    mesh = Mesh(numpy.array(jax.devices()), ("data",))
    total = jax.shard_map(
        lambda block: jax.lax.psum(block.sum(), "data"), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    sharding = NamedSharding(mesh, P(None, None, "data"))
    return total, jax.make_array_from_callback(ROWS.shape, sharding, ROWS.__getitem__)


def check_nested_vmap_under_jit(folder):
    total, rows = total_and_rows()
    with distrepro_fixes.apply("jax-34249"):
        numpy.testing.assert_array_equal(jax.jit(jax.vmap(jax.vmap(total)))(rows), ROWS.sum(axis=-1))


def check_gradients_for_each_example(folder):
    total, rows = total_and_rows()
    with distrepro_fixes.apply("jax-34249"):
        gradients = jax.vmap(jax.vmap(jax.grad(lambda row: total(row**2))))(rows)
    for shard in gradients.addressable_shards:
        numpy.testing.assert_array_equal(shard.data, 2 * ROWS[shard.index])


def check_the_error_returns_once_the_fix_is_undone(folder):
    total, rows = total_and_rows()
    with numpy.testing.assert_raises_regex(TypeError, "axis_index_groups"):
        jax.vmap(jax.vmap(total))(rows)
