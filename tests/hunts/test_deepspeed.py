"""Each check of the deepspeed hunt fails on a planted fault, and passes without it."""

import pytest

from distrepro.cases.catalog import load_catalog
from distrepro.hunting.space import Space
from distrepro.hunting.triage import Triage

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("deepspeed hunt")]

SECONDS = 120
PLANT = """
import deepspeed, torch
from deepspeed import DeepSpeedEngine as Engine, utils
from deepspeed.utils import zero_to_fp32

def after(owner, name, change):
    real = getattr(owner, name)
    setattr(owner, name, lambda *given, **named: change(real(*given, **named), *given))

def fix():
    {fault}
"""
READERS = {"reads_master_weights": True, "reads_gradients": True, "reads_optimizer_state": True}
EXPORTS = {"zero_to_fp32": "at_once", "save_16bit_model": True}
RESUMING = {"resume": True, "optimizer": "adam"}


@pytest.fixture(scope="module")
def recent(runner_of):
    return runner_of("deepspeed", "0.20.3")


@pytest.fixture(scope="module")
def affected(runner_of):
    return runner_of("deepspeed", "0.18.5")


def triage_on(runner, **more):
    cases = [case for case in load_catalog().cases.values() if case.package == "deepspeed"]

    def run(options, seconds, *rest):
        return runner.run(options, SECONDS, *rest)

    return Triage(Space(runner.space, {"ranks": 2, "gathers_together": False}), run, cases, **more)


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 0, "no_sync": True, "evaluation": "within_steps", "rolls_back": True, **RESUMING},
        {"stage": 1, "bf16": True, "optimizer_type": "AdamW", "scheduler_type": "WarmupLR", **READERS},
        {"stage": 2, "gradient_accumulation_steps": 5, "gradient_clipping": 0.2, "reads_norm": True},
        {"stage": 2, "bf16": True, "resume": True, "warm_start": "module_only", "tied": "head", **EXPORTS},
        # The first step's error, which is within the tolerance, stays in a weight that the second leaves.
        {"stage": 1, "bf16": True, "gradient_accumulation_steps": 3, "overlap_comm": True}
        | {"sometimes_used": "even_steps", "optimizer": "adamw", "resume": True, "warm_start": "module_only"},
        {"stage": 3, "bf16": True, "batch_size_grows": True},
        {"stage": 3, "zero_hpz_partition_size": 2, "zero_init": True, "resume": True},
        # With a norm over three values, a small difference in the weights makes a large one in the gradient.
        {"stage": 1, "gradient_accumulation_steps": 3, "gradient_clipping": 0.0, "bf16": True}
        | {"width": 3, "bias": False, "norm": True, "tied": "head", "optimizer": "adamw"},
        {"stage": 3, "local_parts": True, "halves_gradients": "one_by_one", **RESUMING, **READERS},
    ],
)
def test_sound_examples_pass(recent, options):
    outcome = recent.run(options, SECONDS)
    assert outcome.kind == "passed", outcome.evidence
    assert outcome.options == options


def test_a_gradient_of_one_element_may_be_all_rounding(affected):
    scale_before_a_norm = {"width": 16, "hidden": 5, "bias": False, "norm": True, "odd_parameter": "scalar"}
    training = {"stage": 3, "gradient_accumulation_steps": 3, "gradient_clipping": 0.3}
    calls = {"accumulation": "boundary_twice_as_late", "reads_gradients": True}
    outcome = affected.run(training | scale_before_a_norm | calls, SECONDS)
    assert outcome.kind == "passed", outcome.evidence


def test_batch_size_stays_when_an_overflow_has_shifted_the_engines_count(recent):
    overflowing = {"stage": 3, "bf16": True, "check_grad_overflow": True, "overflow": True}
    outcome = recent.run({**overflowing, "batch_size_grows": True}, SECONDS)
    assert outcome.kind == "passed", outcome.evidence
    assert outcome.options == overflowing


@pytest.mark.parametrize(
    ("options", "fault", "cause"),
    [
        ({"gradient_clipping": 0.3}, "Engine.gradient_clipping = lambda _: 0.303", "the weights are wrong"),
        ({}, "Engine.was_step_applied = lambda _: False", "a step is not applied"),
        (
            {"bf16": True, "check_grad_overflow": True, "overflow": True},
            "Engine.was_step_applied = lambda _: True",
            "a step with an infinite gradient is applied",
        ),
        (
            {"evaluation": "between_steps"},
            "after(Engine, 'forward', lambda out, engine, *_: out if engine.module.training else 2 * out)",
            "an evaluation's loss is wrong",
        ),
        (
            {"reads_norm": True},
            "after(Engine, 'get_global_grad_norm', lambda norm, _: 1.01 * norm)",
            "get_global_grad_norm is wrong",
        ),
        (
            {"reads_norm": True},
            "after(Engine, 'get_global_grad_norm', lambda norm, engine: norm + engine.global_rank)",
            "get_global_grad_norm is wrong on some ranks",
        ),
        *(
            (
                {"optimizer": "adam", **READERS},
                f"after(utils, '{reader}', lambda value, *_: 1.01 * value)",
                f"{reader} is wrong",
            )
            for reader in ("safe_get_full_grad", "safe_get_full_fp32_param", "safe_get_full_optimizer_state")
        ),
        (
            EXPORTS,
            "zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint = lambda _: {}",
            "zero_to_fp32's result lacks an entry",
        ),
        (
            {"save_16bit_model": True},
            "after(Engine, 'module_state_dict', lambda state, _: {k: -v for k, v in state.items()})",
            "save_16bit_model's file has wrong weights",
        ),
        (RESUMING, "torch.optim.Adam.load_state_dict = lambda *_: None", "the weights are wrong"),
        (
            {"buffer": "persistent", **RESUMING},
            "after(Engine, 'load_module_state_dict', lambda _, engine: engine.module.shift.neg_())",
            "a buffer is wrong",
        ),
        (
            RESUMING,
            "after(Engine, '_load_zero_checkpoint', lambda _, e, *__: setattr(e, 'global_steps', 0))",
            "a load loses the step",
        ),
        (
            RESUMING,
            "after(Engine, 'load_checkpoint', lambda loaded, *_: (loaded[0], {}))",
            "a load loses the client's state",
        ),
    ],
)
def test_a_planted_fault_is_silent(recent, planted, options, fault, cause):
    outcome = recent.run({"stage": 2, **options}, SECONDS, planted(PLANT.format(fault=fault)))
    assert (outcome.kind, outcome.cause) == ("silent", cause), outcome.evidence


def test_examples_run_side_by_side(recent):
    """Its imports reach networkx, which goes through all variables and so seems to read the port."""
    assert recent.runs_side_by_side


def test_a_deliberate_refusal_is_no_crash(recent):
    assert recent.run({"stage": 2, "prescale_gradients": True}, SECONDS).kind == "refused"


def test_a_key_that_a_release_lacks_is_not_drawn_and_never_passes(affected):
    assert affected.space["gradient_allreduce_op"].chance == 0
    assert affected.run({"stage": 0, "gradient_allreduce_op": "sum"}, SECONDS).kind == "skipped"


@pytest.mark.parametrize(
    ("options", "case"),
    [
        ({"stage": 0, "bf16": True}, "deepspeed-7837"),
        (
            {"stage": 1, "bf16": True, "grad_accum_dtype": "fp32", "immediate_grad_update": False},
            "deepspeed-7985",
        ),
        ({"stage": 3, "stage3_use_all_reduce_for_fetch_params": True, "width": 7}, "deepspeed-8158"),
    ],
)
def test_a_known_bug_is_met_and_named(affected, options, case):
    triage = triage_on(affected)
    outcome = triage.attempt(options)
    assert outcome.kind == "silent", outcome.evidence
    assert triage.explained(outcome).cases == [case]


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=["fp32", "bf16", "fp16"])
def test_a_crash_is_known_by_a_symptom_that_names_its_function(recent, precision):
    triage = triage_on(recent)
    outcome = triage.attempt({"stage": 0, "layout": "channels_last", **precision})
    assert triage.explained(outcome).cases == ["deepspeed-noncontiguous-parameter"]


def test_our_fixes_harm_no_example_of_a_short_hunt(affected):
    triage = triage_on(affected, guards_fixes=True)
    outcomes = [triage.attempt(triage.space.draw(f"1/{number}")) for number in range(12)]
    # This release's ZeRO-3 has a race, with or without our fixes, so only a steady failure is their harm.
    assert [each for each in outcomes if each.failed and not triage.explained(each).remark] == []
    assert sum(outcome.kind == "passed" for outcome in outcomes) >= 4
