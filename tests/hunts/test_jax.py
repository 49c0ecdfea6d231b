"""Each check of the hunt fails on a planted fault, and passes without."""

import pytest

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("jax hunt")]

SECONDS = 120
PLANT = """
import jax
import orbax.checkpoint as ocp

def fix():
    original = {place}
    {place} = lambda first, *rest, **named: {expression}
"""
ON_A_MESH = "jax.sharding.get_abstract_mesh().manual_axes"


@pytest.fixture(scope="module")
def runner(runner_of):
    return runner_of("jax", "0.12.2")


@pytest.mark.parametrize(
    ("cause", "options", "place", "expression"),
    [
        (
            "repeat gives a wrong value",
            {"operation": "repeat", "mode": "constraint", "devices": 1},
            "jax.lax.with_sharding_constraint",
            "original(first, *rest).at[-1].add(1)",  # only the last rank may hold that row
        ),
        (
            "ppermute gives a wrong gradient",
            {"operation": "ppermute", "gradient": True, "axis": "ranks"},
            "jax.lax.ppermute",
            f"original(jax.lax.stop_gradient(first) if {ON_A_MESH} else first, *rest)",
        ),
        (
            "a restored array is wrong",
            {"operation": "checkpoint", "restored_mesh": "transposed", "donated": True},
            "ocp.CheckpointManager.restore",
            "original(first, 0, **named)",
        ),
    ],
)
def test_a_planted_fault_is_found(runner, planted, cause, options, place, expression):
    sound = runner.run(options, SECONDS)
    assert sound.kind == "passed", sound.evidence
    outcome = runner.run(options, SECONDS, planted(PLANT.format(place=place, expression=expression)))
    assert (outcome.kind, outcome.cause) == ("silent", cause), outcome.evidence


@pytest.mark.parametrize(
    "options",
    [
        {"operation": "psum_scatter", "axis": "ranks"},
        {"operation": "reshape", "rows_each": 3, "ranks": 3, "devices": 1},
    ],
)
def test_the_reference_holds_on_one_axis_and_on_odd_sizes(runner, options):
    outcome = runner.run(options, SECONDS)
    assert outcome.kind == "passed", outcome.evidence
