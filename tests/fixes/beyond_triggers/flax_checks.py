"""The flax fix, against the same layer on all the rows."""

import flax.linen
import jax
import numpy

import distrepro_fixes


def check_outputs_and_gradients_are_right_even_if_a_device_has_no_row(folder):
    rows = numpy.random.default_rng(0).normal(3, 2, (3, 4, 2)).astype("float32")
    mask = numpy.arange(4)[:, None] < numpy.array([4, 1, 0])[:, None, None]

    def output(axis_name, rows, mask):
        layer = flax.linen.BatchNorm(False, axis_name=axis_name, use_scale=False, use_bias=False)
        return layer.apply({}, rows, mask=mask, mutable="batch_stats")[0] * mask

    def split(rows):
        return jax.vmap(lambda *own: output("data", *own), axis_name="data")(rows, mask)

    def with_gradient(function):
        return function(rows), jax.grad(lambda rows: (function(rows) ** 3).sum())(rows)

    expected = with_gradient(lambda rows: output(None, rows, mask))
    assert not numpy.allclose(split(rows), expected[0], atol=1e-4)
    with distrepro_fixes.apply("flax-2417"):
        numpy.testing.assert_allclose(with_gradient(split), expected, atol=1e-3)
