"""Two arrays are sharded over one axis of a mesh and replicated over the other. To concatenate them, the
compiler has each device write its part into zeros and then adds the parts up, over all devices. The replicas
are added too, so every value comes out multiplied by the size of the second axis.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distrepro.cases import Case

CASE = Case(
    id="jax-24576",
    package="jax",
    title="concatenate multiplies partly replicated arrays by their number of replicas",
    link="https://github.com/jax-ml/jax/issues/24576",
    kind="silent",
    when="Arrays are concatenated along a dimension that is sharded over only some of the mesh's axes.",
    harm="The result is a multiple of the right one, with no error.",
    symptom=r"AssertionError: concatenate doubled every value",
    framework="jax",
    devices=4,
    features=["jax"],
    signs=["concatenate", "concat"],
    no_patch="The fault is in the compiler, which Python cannot patch.",
)


def check_concatenate(replicas: int) -> None:
    mesh = Mesh(numpy.array(jax.devices()).reshape(-1, replicas), ("data", "model"))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    shards = mesh.shape["data"]
    expected = numpy.arange(1, 4 * shards + 1, dtype=numpy.float32)

    def spread(whole: Any) -> Any:
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    joined = jnp.concatenate([spread(expected[:shards]), spread(expected[shards:])])
    assert joined.shape == expected.shape, f"concatenate gave the shape {joined.shape}"
    for shard in joined.addressable_shards:
        got, right = shard.data.tolist(), expected[shard.index].tolist()
        fault = "doubled every value" if got == [2 * value for value in right] else "is wrong"
        assert got == right, f"concatenate {fault}: a device holds {got}, expected {right}"


def control() -> None:
    check_concatenate(replicas=1)


def trigger() -> None:
    check_concatenate(replicas=2)
