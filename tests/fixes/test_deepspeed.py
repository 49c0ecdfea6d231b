"""The DeepSpeed fixes beyond their cases' triggers, on two ranks of real releases."""

import functools
import itertools
from pathlib import Path

import pytest
from tools.releases import interpreter_for

from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.cases.script import Script
from distrepro.ranks.options import RankOptions

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("deepspeed fixes")]

CHECKS = Path(__file__).with_name("deepspeed_checks.py")
PRIVATE_CASE = """\
"Runs one check."
import runpy

import deepspeed

from distrepro.cases import Case

CASE = Case(
    id="deepspeed-check", package="deepspeed", title="A check", kind="silent", when="Always.", harm="None.",
    symptom="AssertionError: found ",
)

def control():
    deepspeed.comm.barrier()

def trigger():
    runpy.run_path({checks!r})[{name!r}](**{arguments!r})
"""


@pytest.fixture(scope="module")
def runner():
    with CaseRunner(RankOptions(nproc=2, backend="gloo"), print) as runner:
        yield runner


@functools.cache
def release(version):
    return interpreter_for("deepspeed", version)


@pytest.fixture
def check(runner, tmp_path):
    def run(version, name, **arguments):
        path = tmp_path / "deepspeed_check.py"
        path.write_text(PRIVATE_CASE.format(checks=str(CHECKS), name=name, arguments=arguments))
        result = runner.run(read_case(path), release(version))
        assert (result.version, result.verdict) == (version, "not-affected"), result.detail

    return run


@pytest.mark.parametrize(("stage", "bf16"), [(1, False), (2, False), (1, True)])
def test_training_with_an_empty_parameter_gives_the_exact_weights(check, stage, bf16):
    check("0.19.5", "empty_parameter_inside_a_partition", stage=stage, bf16=bf16)


def test_parameters_after_an_empty_one_read_their_own_gradient(check):
    check("0.19.5", "gradients_beside_an_empty_parameter")


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, False), (2, True)])
def test_with_both_fixes_an_empty_parameter_may_lie_anywhere(check, stage, offload):
    check("0.19.5", "empty_parameters_anywhere", stage=stage, offload=offload)


def test_the_barrier_still_works_on_a_ccl_backend_without_device_ids(check):
    check("0.19.5", "barrier_on_ccl")


def test_the_fixed_calls_still_reach_the_communication_log(check):
    check("0.19.5", "communication_log")


def test_zero3_trains_modules_with_some_or_only_empty_parameters(check):
    check("0.20.3", "empty_parameters_under_zero3")


def test_training_by_all_reduce_fetch_never_reads_padding(check):
    check("0.18.5", "all_reduce_fetch")


@pytest.mark.parametrize("version", ["0.18.5", "0.20.3"])
@pytest.mark.parametrize("stage", [1, 2])
def test_every_offloaded_pass_counts_once(check, version, stage):
    check(version, "offloaded_passes", stage=stage)


@pytest.mark.parametrize("order", list(itertools.permutations(["7786", "7837"])), ids="-".join)
def test_a_bf16_run_resumes_with_its_momentum(check, tmp_path, order):
    check("0.18.4", "bf16_resume", folder=str(tmp_path), order=order, saved_with_fix=True)


def test_a_checkpoint_from_before_the_fix_keeps_its_weights_and_warns(check, tmp_path):
    check("0.18.4", "bf16_resume", folder=str(tmp_path), order=["7786", "7837"], saved_with_fix=False)


def test_without_the_early_step_both_wrappers_start_and_resume_rightly(check, tmp_path):
    check("0.20.3", "no_step_at_start", folder=str(tmp_path))


def test_a_load_refreshes_only_a_stale_copy_of_the_weights(check, tmp_path):
    check("0.20.3", "warm_starts", folder=str(tmp_path))


def test_groups_train_on_with_their_saved_settings_after_a_universal_load(check, tmp_path):
    check("0.20.3", "training_after_a_universal_load", folder=str(tmp_path))


def test_frozen_and_tied_weights_are_exported_from_a_checkpoint_of_before_the_fix(check, tmp_path):
    check("0.20.3", "export_of_frozen_weights", folder=str(tmp_path))


@pytest.mark.parametrize("fix", ["round-robin-wrong-parameter", "zero1-overlap-unreduced"])
def test_a_checkpoint_from_before_the_fix_trains_on_exactly(check, tmp_path, fix):
    check("0.20.3", "resume_across_a_fix", folder=str(tmp_path), fix=fix)


class TestWhatWasRightStaysTheSame:
    def test_a_checkpoint_of_an_fp32_run_loads_in_bf16(self, check, tmp_path):
        check("0.18.4", "fp32_checkpoint_in_bf16", folder=str(tmp_path))

    def test_a_checkpoint_loads_into_other_parameter_groups(self, check, tmp_path):
        check("0.18.4", "checkpoint_of_other_groups", folder=str(tmp_path))

    def test_a_discarded_backward_pass(self, check):
        check("0.18.5", "discarded_pass")

    def test_a_transfer_whose_handle_is_dropped(self, check):
        check("0.19.5", "dropped_handles")

    def test_a_gloo_barrier_beside_an_accelerator_that_has_none(self, check):
        check("0.19.5", "barrier_beside_an_accelerator_without_one")

    @pytest.mark.parametrize("stage", [1, 2])
    def test_an_empty_first_parameter(self, check, stage):
        check("0.19.5", "leading_empty_parameter", stage=stage)


@pytest.mark.parametrize(
    ("version", "expected"), [("0.17.6", [7985]), ("0.18.5", []), ("0.20.3", [7981, 8298, 8303, 8312])]
)
def test_only_a_release_seen_to_be_sound_needs_no_fix(check, version, expected):
    check(version, "needless_fixes", expected=expected)


def test_offload_code_that_is_not_understood_is_not_called_sound(check):
    check("0.18.5", "unknown_offload_code")


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("version", ["0.18.4", "0.18.5", "0.19.5", "0.20.3"])
def test_all_fixes_apply_twice_in_any_order_and_undo(check, version, seed):
    check(version, "all_fixes_together", seed=seed)


@pytest.mark.parametrize("version", ["0.18.4", "0.20.3"])
def test_starting_does_not_build_the_shared_memory_op(check, version):
    check(version, "nothing_was_compiled")


def test_a_script_does_not_build_the_shared_memory_op(runner, tmp_path):
    script = tmp_path / "report.py"
    script.write_text(
        "import deepspeed\n"
        "from deepspeed.ops.op_builder.builder import OpBuilder\n"
        "def refuse(*args, **kwargs):\n"
        "    raise AssertionError('it was built')\n"
        "OpBuilder.jit_load = refuse\n"
        "deepspeed.init_distributed('gloo')\n"
        "deepspeed.comm.barrier()\n"
    )
    result = runner.run(Script.read(script, "it was built", "deepspeed"), release("0.20.3"))
    assert result.verdict == "not-affected", result.detail


@pytest.mark.parametrize("version", ["0.17.6", "0.18.5", "0.20.3"])
def test_an_fp16_loss_is_scaled_once_whether_or_not_the_release_does_it(check, version):
    check(version, "loss_scaled_once", with_fused=version != "0.17.6")  # there that wrapper never steps
