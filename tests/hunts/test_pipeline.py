"""The hunt passes sound pipelines, and fails on each of torch's bugs until that bug's fix is applied."""

import pytest

from distrepro.cases.catalog import load_catalog

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pipeline hunt")]

SECONDS = 60
SPLIT = {"schedule": "InterleavedZeroBubble"}
GRADIENT = "a gradient is wrong"


@pytest.fixture(scope="module")
def runner(runner_of):
    return runner_of("pipeline")


@pytest.mark.parametrize(
    "options",
    [
        {
            "schedule": "1F1B",
            "ranks": 3,
            "keyword": "tensor",
            "boundary": "mask",
            "evaluate": "between_steps",
        },
        {"schedule": "DualPipeV", "ranks": 4, "wrapper": "fsdp", "reduction": "sum", "accumulation": 2},
        {"schedule": "LoopedBFS", "split": "traced", "norm": "batch", "unused": True, "output": "tuple"},
    ],
)
def test_sound_examples_pass(runner, options):
    outcome = runner.run(options, SECONDS)
    assert outcome.kind == "passed", outcome.evidence


@pytest.mark.parametrize(
    ("names", "cause", "options"),
    [
        (
            "144530 pipeline-ddp-second-step",
            GRADIENT,
            {**SPLIT, "ranks": 4, "wrapper": "ddp", "unused": True},
        ),
        ("188558", "a buffer is wrong", {"norm": "batch", "evaluate": "between_steps"}),
        ("pipeline-accumulation", GRADIENT, {"accumulation": 2, "ranks": 4, "wrapper": "fsdp"}),
        (
            "pipeline-accumulation pipeline-ddp-second-step",
            "RuntimeError",
            {"accumulation": 2, "ranks": 4, "wrapper": "ddp", "gradient_as_bucket_view": True},
        ),
        (
            "pipeline-deferred-receives",
            "an output is wrong",
            {"schedule": "ZBVZeroBubble", "defer_pp_recv": True},
        ),
        (
            "pipeline-second-schedule",
            GRADIENT,
            {
                "schedule": "Interleaved1F1B",
                "evaluate": "between_steps",
                "evaluate_by": "schedule_without_loss",
            },
        ),
        ("pipeline-v-eval", "AssertionError", {"schedule": "DualPipeV", "evaluate": "between_steps"}),
        ("zero-bubble-frozen-stage", GRADIENT, {**SPLIT, "frozen": "first_stage", "boundary": "two"}),
        (
            "zero-bubble-resharded",
            GRADIENT,
            {**SPLIT, "ranks": 4, "wrapper": "fsdp", "shards_layers": True, "reshard_after_forward": True},
        ),
    ],
)
def test_a_bug_is_found_and_its_fix_holds_beyond_its_case(runner, names, cause, options):
    assert runner.run(options, SECONDS).cause.startswith(cause)
    fixed = runner.run(options, SECONDS, [load_catalog().get(f"torch-{name}") for name in names.split()])
    assert fixed.kind == "passed", fixed.evidence
