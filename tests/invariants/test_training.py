import os
import re
from pathlib import Path

import pytest
from tools.releases import interpreter_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("training")]

OPENING = "training differs from one process on all the data: rank 0: "
FAULTS = {
    "sum": [f"after step 1, {OPENING}", "the gradient of 0.weight is 2 times the expected value"],
    "means": [f"after step 1, {OPENING}0.weight has", "it matches a mean of means"],
    "lost": [f"after step 2, {OPENING}0.weight has an update that is off by"],
    "late": [f"after step 3, {OPENING}", "0.weight was not updated"],
}
MISTAKES = {
    "stale": "the optimizer holds the parameters from before sharding",
    "unseeded": "the ranks' models began with different weights",
    "few": "train yielded no model after step 3 of 3",
    "many": "train yielded more often",
    "same": "all ranks have the same data",
    "tiny": "the updates are too small",
    "no_steps": "they have [0, 0]",
    "uneven": "they have [3, 2]",
    "flat": "a list of micro-batches for each step",
    "wrapped": "wrap or shard it inside train",
    "no_generator": "train must be a generator",
}


@pytest.fixture(scope="module")
def tests(new_project):
    project = new_project()
    project.copy_sample("training")
    return project.run().tests


def assert_only_faults_fail(tests, name):
    fault = name.removesuffix("]").rpartition("[")[2].rpartition("-")[2]
    assert tests[name].outcome == ("failed" if fault in FAULTS else "passed"), tests[name].text
    message = tests[name].text.partition("\n\n")[0]
    for words in FAULTS.get(fault, ()):
        assert words in message
    assert ("mean of means" in message) == (fault == "means")


@pytest.mark.parametrize("fault", ["sound", *FAULTS])
@pytest.mark.parametrize("name", ["training[ddp-", "training[fsdp-", "training[bf16-", "mesh["])
def test_a_planted_fault_is_named(tests, name, fault):
    assert_only_faults_fail(tests, f"test_{name}{fault}]")


def test_other_sound_training_passes(tests):
    for name in ("adam_with_clipping[ddp]", "adam_with_clipping[fsdp]", "sizes_in_tokens"):
        assert tests[f"test_{name}"].outcome == "passed"


@pytest.mark.parametrize("fault", ["sound", "lost"])
def test_rounding_noise_is_allowed_for_and_hides_no_fault(tests, fault):
    assert_only_faults_fail(tests, f"test_gradient_of_noise[{fault}]")


def test_an_unused_parameter_may_be_stepped_or_not_but_alike_on_all_ranks(tests):
    outcomes = [tests[f"test_unused_parameter[{way}]"].outcome for way in ("skipped", "zero", "by_rank")]
    assert outcomes == ["passed", "passed", "failed"]
    assert "the ranks have diverged: spare differs" in tests["test_unused_parameter[by_rank]"].text


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_explained(tests, mistake):
    assert MISTAKES[mistake] in tests[f"test_mistake[{mistake}]"].text.partition("\n\n")[0]


def test_training_that_is_hard_to_judge(project):
    project.copy_sample("training_verdicts")
    tests = project.run().tests
    assert len(tests) > 30
    assert {name: test.text for name, test in tests.items() if test.outcome != "passed"} == {}


def run_with(release, project):
    paths = [*release.paths, *map(str, Path(release.python).parents[1].glob("lib/*/site-packages"))]
    return project.run(env={"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}).tests


@pytest.mark.releases
def test_the_example_of_trainer_in_the_docs(project):
    root = Path(__file__).parents[2]
    page = (root / "docs/invariants.md").read_text()
    (example,) = (code for code in re.findall(r"(?s)```python\n(.*?)```", page) if "Trainer(" in code)
    assert len(example.splitlines()) < 15
    faulty = example.replace("test_trainer", "test_faulty").replace(
        "use_cpu=True", "use_cpu=True, average_tokens_across_devices=False"
    )
    fixtures = (root / "tests/support/samples/trainer_training.py").read_text()
    project.write("test_trainer.py", "\n\n".join([fixtures, example, faulty]))
    tests = run_with(interpreter_for("transformers", "5.27.1", ["accelerate"]), project)
    assert tests["test_trainer"].outcome == "passed", tests["test_trainer"].text
    assert "it matches a mean of means" in tests["test_faulty"].text


@pytest.mark.releases
def test_deepspeed(project):
    project.copy_sample("deepspeed_training")
    tests = run_with(interpreter_for("deepspeed", "0.20.3"), project)
    assert len(tests) == 20
    for name in tests:
        assert_only_faults_fail(tests, name)
