"""The MaxText fix, on a release with the bug."""

import tempfile
from pathlib import Path

import jax
import numpy
from jax.experimental.multihost_utils import process_allgather
from maxtext.input_pipeline.synthetic_data_processing import SyntheticDataIterator

import distrepro_fixes
from distrepro_repros.maxtext.maxtext_4122 import first_batch


class OwnTokens(SyntheticDataIterator):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        tokens, *others = self.data
        self.data = (tokens % 7, *others)


def check_a_subclass_keeps_its_own_tokens(folder):
    def tokens():
        with tempfile.TemporaryDirectory() as folder:
            batch = first_batch(OwnTokens, {"fsdp": jax.device_count()}, "auto", Path(folder))
        return process_allgather(batch["inputs"], tiled=True)

    expected = tokens()
    with distrepro_fixes.apply("maxtext-4122"):
        numpy.testing.assert_array_equal(tokens(), expected)
