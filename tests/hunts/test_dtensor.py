"""The dtensor hunt passes on sound operations, and each of its checks fails on a planted fault."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dtensor hunt")]

PATIENCE = 120
PLANTED = """
import torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

def like(x, part, placements=None):
    placements = placements or x.placements
    return DTensor.from_local(part, x.device_mesh, placements, shape=x.shape, stride=x.stride())

def fail(error):
    raise error

def fix():
    {}
"""
TRANSPOSE = {"operation": "transpose", "placement": "Shard"}  # x.t(), then t.transpose(0, -1), and so on
SIGN = {"operation": "sign", "placement": "Shard"}  # x.abs(), then x.neg(), and so on


@pytest.fixture(scope="module")
def runner(runner_of):
    return runner_of("dtensor")


@pytest.fixture
def run(runner, planted):
    def run(options, fault="pass"):
        outcome = runner.run(options, PATIENCE, planted(PLANTED.format(fault)))
        print(outcome.evidence)
        return outcome

    return run


@pytest.mark.parametrize(
    "options",
    [
        {**SIGN, "shards": "empty rows", "ranks": 3, "incoming_gradient": "Partial"},
        {**TRANSPOSE, "shards": "uneven", "transposed": True, "chained": True, "second": "sum"},
        {"operation": "mul", "placement": "Partial", "other_arguments": "random", "seed": 1},
        {"operation": "copy", "placement": "Partial", "ranks": 4, "incoming_gradient": "Shard"},
        # It is wrong where the ranks' hashes differ, which must not be left to chance.
        {"operation": "distance", "placement": "Partial", "ranks": 4},
    ],
    ids=lambda options: options["operation"],
)
def test_sound_operations_pass(run, options):
    assert run(options).kind == "passed"


@pytest.mark.parametrize(
    ("neg", "what", "figures"),
    [
        ("x * -1.001", "value", "the result has"),
        ("x * float('nan')", "value", "has nan for"),
        ("-x.double()", "value", "the result is float64 [4, 6], not float32 [4, 6]"),
        ("-x[None]", "value", "the result is float32 [1, 4, 6]"),
        ("(-x, -x)", "value", "there are 2 results"),
        ("like(x, -x.to_local()[dist.get_rank() :])", "value", "rank 1's part of the result"),
        ("like(x, dist.get_rank() - x.full_tensor(), [Replicate()])", "value", "the result has"),
        ("x.detach() - 2 * x", "gradient", "x.grad has"),
        ("-x.detach()", "gradient", "x.grad has 0 for"),
    ],
)
def test_a_wrong_result_is_named(run, neg, what, figures):
    outcome = run(SIGN, f"DTensor.neg = lambda x: {neg}")
    assert (outcome.kind, outcome.cause) == ("silent", f"sign gives a wrong {what}")
    assert "`x.neg()` with x Shard(0)" in outcome.detail
    assert figures in outcome.detail


def test_partial_arguments_expose_an_operation_that_ignores_the_reduction(run):
    outcome = run({**SIGN, "placement": "Partial"}, "DTensor.abs = lambda x: like(x, x.to_local().abs())")
    for reduction in ("sum", "avg", "max", "min"):
        assert f"wrong value: `x.abs()` with x Partial({reduction})" in outcome.evidence
    assert "wrong value: `x.abs()` with x Partial(product)" not in outcome.evidence  # abs commutes with it


def test_a_second_operation_is_blamed_for_its_own_fault(run):
    fault = "DTensor.cumsum = lambda x, dim: like(x, x.to_local().cumsum(dim))"
    outcome = run({**TRANSPOSE, "chained": True, "second": "cumsum"}, fault)
    assert outcome.cause == "cumsum of a result gives a wrong value"


def test_a_placement_that_no_argument_has_meets_every_second_operation(run):
    options = {"operation": "all", "placement": "Shard", "chained": True}
    outcome = run(options, "DTensor.clone = lambda x: ~x")
    assert outcome.cause == "copy of a Partial mask gives a wrong value"


def test_neither_a_crash_nor_a_wrong_result_hides_the_next(run):
    fault = "DTensor.abs = lambda x: fail(KeyError()) if dist.get_rank() else like(x, x.to_local().abs())"
    outcome = run(SIGN, f"{fault}; DTensor.neg = DTensor.sgn = lambda x: x")
    assert outcome.cause == "sign gives a wrong value"
    assert outcome.detail.endswith("Also wrong: `x.sgn()`")


def test_a_crash_on_some_of_four_ranks_is_no_hang(run):
    fault = (
        "DTensor.abs = lambda x: fail(KeyError()) if dist.get_rank() > 1 else x.full_tensor().sum().item()"
    )
    assert run({**SIGN, "ranks": 4}, fault).kind == "crash"


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("DTensor.t = lambda x: fail(IndexError('broken'))", "crash"),
        ("DTensor.t = lambda x: fail(NotImplementedError())", "passed"),
        (
            "DTensor.t = DTensor.transpose = DTensor.permute = DTensor.movedim = "
            "lambda *_: fail(RuntimeError('this requires redistribution'))",
            "refused",
        ),
    ],
    ids=["crash", "one refusal", "only refusals"],
)
def test_errors_are_told_apart(run, fault, kind):
    outcome = run(TRANSPOSE, fault)
    assert outcome.kind == kind
    assert kind == "passed" or "`x.t()` with x Shard(0)" in outcome.detail


def test_plain_torch_takes_every_expression(run):
    """One that it rejects would never be tried."""
    lines = [
        "from distrepro_hunts import dtensor as hunt",
        "inputs = hunt.Inputs(None, hunt.sizes('even', 2), 0, False)",
        "codes = [code for codes in hunt.OPERATIONS.values() for code in codes]",
        "codes += [f'r = x; {code}' for code in hunt.SECOND_OPERATIONS.values()]",
        "assert not (rejected := [code for code in codes if not hunt.reference(code, inputs)]), rejected",
    ]
    assert run(TRANSPOSE, "; ".join(lines)).kind == "passed"
