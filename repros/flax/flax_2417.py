"""With `axis_name`, a normalisation layer takes each device's mean, and then the mean of those. A mask leaves
the devices with different numbers of rows, so a row of a device with few counts for more. The report is about
batches of unequal size, which a mask is the way to have.
"""

from typing import Any

import flax.linen
import jax
import numpy

from distrepro.cases import Case

CASE = Case(
    id="flax-2417",
    package="flax",
    title="BatchNorm with a mask averages the devices' means, not the rows",
    link="https://github.com/google/flax/issues/2417",
    kind="silent",
    when="BatchNorm has an axis_name, and a mask leaves the devices with different numbers of elements, as "
    "padding does.",
    harm="The batch's statistics and the running ones lean towards the devices with the most padding.",
    symptom=r"the batch's mean [\d.]+ is the mean of the devices' means",
    framework="jax",
    features=["jax"],
    signs=["BatchNorm"],
    at_fault="flax.linen.normalization:_compute_stats",
)


def check(rank: int, world_size: int, rows_of_first: int) -> None:
    rows = numpy.arange(4.0 * world_size, dtype=numpy.float32).reshape(world_size, 4, 1)
    mask = numpy.ones(rows.shape, bool)
    mask[0, rows_of_first:] = False
    layer = flax.linen.BatchNorm(use_running_average=False, momentum=0.0, axis_name="data")
    variables = layer.init(jax.random.key(0), rows[0])

    def statistics(own: Any, mask: Any) -> Any:
        return layer.apply(variables, own, mask=mask, mutable="batch_stats")[1]["batch_stats"]

    found = jax.pmap(statistics, "data")(rows[rank : rank + 1], mask[rank : rank + 1])
    mean, variance = (found[name].addressable_data(0).item() for name in ("mean", "var"))
    is_of_means = rows_of_first < 4 and numpy.isclose(mean, rows.mean(1, where=mask).mean())
    assert not is_of_means, (
        f"the batch's mean {mean} is the mean of the devices' means, not {rows[mask].mean()}"
    )
    expected = [rows[mask].mean(), rows[mask].var()]
    assert numpy.allclose([mean, variance], expected), f"got {mean} and {variance}, expected {expected}"


def control(rank: int, world_size: int) -> None:
    check(rank, world_size, rows_of_first=4)


def trigger(rank: int, world_size: int) -> None:
    check(rank, world_size, rows_of_first=1)
