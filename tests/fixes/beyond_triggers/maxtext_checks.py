"""The MaxText fix, against the first release without the bug."""

import tempfile
from pathlib import Path

import jax
import numpy
from jax.sharding import Mesh
from maxtext.input_pipeline.synthetic_data_processing import SyntheticDataIterator

import distrepro_fixes
from distrepro_fixes.maxtext_4122 import REPLACEMENT
from distrepro_repros.maxtext.maxtext_4122 import configure


def config_and_mesh(axes):
    with tempfile.TemporaryDirectory() as folder:
        config = configure(axes, "auto", Path(folder))
    devices = numpy.array(jax.devices()).reshape([axes.get(name, 1) for name in config.mesh_axes])
    return config, Mesh(devices, config.mesh_axes)


def check_the_replacement_gives_upstreams_batch_on_other_meshes(folder):
    for axes in [{"fsdp": 4, "tensor": 2}, {"data": 2, "fsdp": 2, "context": 2}]:
        config, mesh = config_and_mesh(axes)
        ours, theirs = next(REPLACEMENT(config, mesh)), next(SyntheticDataIterator(config, mesh))
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert (ours[name].sharding.spec, ours[name].dtype) == (
                theirs[name].sharding.spec,
                theirs[name].dtype,
            )
            for mine, other in zip(
                ours[name].addressable_shards, theirs[name].addressable_shards, strict=True
            ):
                numpy.testing.assert_array_equal(mine.data, other.data)


def check_a_sound_iterator_keeps_its_own_batches(folder):
    iterator = SyntheticDataIterator(*config_and_mesh({"fsdp": 8}))
    batch = next(iterator)
    iterator.data_generator = lambda *_: batch
    with distrepro_fixes.apply("maxtext-4122"):
        assert next(iterator) is batch
