"""Each check of the hunt fails on a planted fault, and passes without."""

import pytest

from distrepro.cases.catalog import load_catalog

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("trl hunt")]

SECONDS = 120
UNEQUAL = {"unequal_lengths": True, "accumulation": 2}
PLANT = """
import torch, accelerate

def fix():
    original = {place}
    {place} = lambda first, *rest, **named: {expression}
"""


@pytest.fixture(scope="module")
def runner(runner_of):
    return runner_of("trl", "1.13.0")


@pytest.mark.parametrize(
    "options",
    [
        {**UNEQUAL, "trainer": "SFT", "ranks": 3, "packing": "bfd", "lora": True, "evaluates": True},
        {**UNEQUAL, "trainer": "DPO", "in_one_batch": True, "dpo_loss": "ipo", "sync_ref_model": True},
        {**UNEQUAL, "trainer": "GRPO", "beta": 0.1, "second_reward": "for some", "reward_logs": "always"},
        {"trainer": "RLOO", "num_generations": 4, "num_iterations": 2, "unequal_lengths": True},
    ],
)
def test_sound_examples_pass(runner, options):
    outcome = runner.run(options, SECONDS)
    assert outcome.kind == "passed", outcome.evidence


@pytest.mark.parametrize(
    ("cause", "place", "expression"),
    [
        (
            "the update is wrong",
            "accelerate.Accelerator.backward",
            "original(first, rest[0] * first.num_processes)",
        ),
        (
            "the ranks drift apart",
            "torch.nn.parallel.DistributedDataParallel.forward",
            "first.module(*rest, **named)",
        ),
        ("the logged", "accelerate.Accelerator.gather_for_metrics", "rest[0]"),
    ],
)
def test_a_planted_fault_is_found(runner, planted, cause, place, expression):
    fault = planted(PLANT.format(place=place, expression=expression))
    outcome = runner.run({"trainer": "DPO", "unequal_lengths": True}, SECONDS, fault)
    assert (outcome.kind, outcome.cause.startswith(cause)) == ("silent", True), outcome.evidence


@pytest.mark.parametrize(
    ("case_id", "options"),
    [
        ("trl-7310", {"trainer": "RLOO", "reward_logs": "by outcome", "ranks": 3}),
        ("trl-precompute-in-memory", {"trainer": "DPO", "precompute_ref_log_probs": True, "evaluates": True}),
    ],
)
def test_a_bug_is_found_and_its_fix_holds_beyond_its_case(runner, case_id, options):
    assert runner.run(options, SECONDS).failed
    fixed = runner.run(options, SECONDS, [load_catalog().get(case_id)])
    assert fixed.kind == "passed", fixed.evidence
