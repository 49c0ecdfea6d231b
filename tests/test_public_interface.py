"""What is here has been released, and must keep working. Additions are fine."""

import functools
import importlib.metadata
import inspect

import click
import pytest

import distrepro.cases
import distrepro.invariants
import distrepro_fixes
from distrepro.cases.catalog import load_catalog
from distrepro.cli import main

CASE_IDS = {
    "accelerate": "3280 3556 3952 3996 4122 4165 4195 4235 4245 4248 4359 batch-sampler-epoch "
    "dispatch-dataset-state dispatch-skip-first-batches partial-sampler-metrics "
    "skip-twice-iterable split-dispatch-resume",
    "datasets": "8568",
    "deepspeed": "5439 7786 7837 7981 7985 8158 8279 8298 8303 8312 bf16-optimizer-zero-to-fp32 "
    "elastic-checkpoint-step noncontiguous-parameter round-robin-wrong-parameter "
    "step-at-start universal-first-group universal-frozen-weights warm-start-undone "
    "zero1-overlap-unreduced zero3-empty-parameter zero3-leaf-input-without-grad",
    "grain": "1178",
    "jax": "24576 34249",
    "maxtext": "4122",
    "pytorch-ignite": "2803",
    "pytorch-lightning": "21251 21838",
    "torch": "139735 143580 144657 164929 172288 185167 190626 192202 192920 196996 "
    "dcp-unused-parameter dtensor-adaptive-pool-unbatched dtensor-any-counts-ranks "
    "dtensor-conv-no-halo dtensor-cumsum-negative-dim dtensor-embedding-transposed "
    "dtensor-gather-smaller-index dtensor-index-add-lost dtensor-inf-norm-of-max "
    "dtensor-mean-loss-gradient dtensor-shift-returns-input dtensor-threshold-of-max "
    "dtensor-view-dtype-partial fsdp2-divided-twice fsdp2-reentrant-twice "
    "full-state-dict-stateless-optimizer hsdp-unused-last-micro-batch "
    "set-state-dict-rank0-hang",
    "torchdata": "1437 1513",
    "torchmetrics": "3336",
    "torchtitan": "4288",
    "transformers": "39659 40691 46731 47688 48690 48805 eval-loss-padding predict-order",
    "trl": "6380",
    "webdataset": "502",
}
RUNNING = "--case --cases --json --nproc --backend --repeat"
RELEASES = f"{RUNNING} --git --with --script --symptom --timeout --jobs --rerun"
COMMANDS = {
    "check": f"{RUNNING} --python -v",
    "matrix": f"{RELEASES} --versions --search --shard --record --recorded",
    "bisect": f"{RELEASES} --from --to",
    "audit": "--json --results --cases --config --ignore --verbose -v",
    "report": "--format --output --cases",
    "list": "--cases",
    "show": "--cases",
    "new": "--cases",
    "export": "--cases --results --output -o",
    "repro": "--cases --json --nproc --backend --repeat --timeout --jobs --recorded --all",
    "nightly": f"{RUNNING} --timeout --jobs --rerun --shard --recorded --source --summary --hunt-seconds",
    "hunt": "--python --versions --git --with --config --seconds --examples --seed --example --guard-fixes "
    "--cases --jobs --json --write-cases --ignore",
    "vet": "--nproc --python --config --ignore --network --memory --timeout --no-sandbox --json -m",
    "envs prune": "--older-than --all",
}
# How many words a command takes beside its options; -1 is any number.
ARGUMENTS = {"check": 0, "list": 0, "envs list": 0, "envs prune": 0}
ARGUMENTS |= dict.fromkeys(["matrix", "bisect", "show", "new", "export"], 1)
ARGUMENTS |= dict.fromkeys(["audit", "report", "repro", "nightly", "hunt", "vet"], -1)
EXTRAS = (
    "accelerate datasets deepspeed grain jax lightning maxtext pytorch-ignite pytorch-lightning torch "
    "torchdata torchmetrics torchtitan transformers trl webdataset xdist"
)
SETTINGS = (
    "nproc ranks_backend ranks_timeout ranks_start ranks_all ranks_no_collective_check repro_json "
    "repro_repeat fail_on_affected ranks_adopt ranks_check_races ranks_framework"
)
PARAMETERS = [
    (distrepro_fixes.apply, "case_id"),
    (distrepro_fixes.apply_all, ""),
    (distrepro_fixes.available, ""),
    (distrepro.invariants.assert_each_sample_once, "seen expected group"),
    (distrepro.invariants.assert_replicas_agree, "value rtol atol group"),
    (
        distrepro.invariants.assert_step_matches_reference,
        "model batches loss step accumulate rtol atol group",
    ),
    (
        distrepro.invariants.assert_training_matches_reference,
        "model batches loss train optimizer size max_grad_norm dtype tolerance group",
    ),
    (distrepro.invariants.assert_resume_matches, "uninterrupted resumed rtol atol world_size group"),
    (distrepro.invariants.nan_filled_memory, ""),
    (
        distrepro.cases.Case,
        "id package title kind when harm symptom link requires only_with component variants world_sizes "
        "framework devices timeout repeat check_races workaround settings found_by features signs at_fault "
        "intended no_patch",
    ),
]


def test_case_ids():
    catalog = load_catalog()
    assert not catalog.refused
    assert {
        f"{name}-{rest}" for name, ids in CASE_IDS.items() for rest in ids.split()
    } <= catalog.cases.keys()


def parameters_of(name):
    return functools.reduce(lambda group, word: group.commands[word], name.split(), main).params


@pytest.mark.parametrize("name", COMMANDS)
def test_options(name):
    assert set(COMMANDS[name].split()) <= {flag for option in parameters_of(name) for flag in option.opts}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments(name):
    arguments = [each for each in parameters_of(name) if isinstance(each, click.Argument)]
    counts = [argument.nargs for argument in arguments]
    assert (-1 if -1 in counts else sum(counts)) == ARGUMENTS[name]


def test_extras():
    assert set(EXTRAS.split()) <= set(importlib.metadata.metadata("distrepro").get_all("Provides-Extra"))


@pytest.mark.parametrize(("function", "names"), PARAMETERS)
def test_functions(function, names):
    assert list(inspect.signature(function).parameters)[: len(names.split())] == names.split()


def test_pytest_options_and_fixtures(project):
    output = project.run("--help").output
    for name in SETTINGS.split():
        assert f"--{name.replace('_', '-')}" in output
        assert f"  {name} (" in output
    fixtures = {line.partition(" ")[0] for line in project.run("--fixtures").output.splitlines()}
    assert {"rank", "world_size", "rank_device", "shared_tmp_path", "nan_memory"} <= fixtures


def test_only_our_own_names_are_installed():
    names = importlib.metadata.distribution("distrepro").read_text("top_level.txt").split()
    assert sorted(names) == ["distrepro", "distrepro_fixes", "distrepro_hunts", "distrepro_repros"]
