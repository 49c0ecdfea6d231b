"""Whole projects against the real record: what is found in them, and what the answer opens with."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from distrepro.audit import project
from distrepro.cli import main

OFFLOAD = {
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "gradient_accumulation_steps": "auto",
}
SETUP = """
import os
os.mkdir("it ran")
_deps = ["deepspeed==0.18.6", "numpy>=1"]
deps = {"deepspeed": _deps[0]}
setup(keywords=["torch"], install_requires=[deps["deepspeed"]], description="torch>=2.1 is needed")
"""


def listed(outcome):
    return re.findall(r"(?m)^  (?:may be )?affected .*  (\S+): ", outcome.stdout)


def statuses(audit, *arguments):
    audit(*arguments, "--json", "out.json")
    return {each["case"]: each["audit"] for each in json.loads(Path("out.json").read_text())["results"]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", SETUP),
        ("setup.cfg", "[options]\ninstall_requires =\n  numpy\n  deepspeed==0.18.6  # pinned\n"),
        ("setup.cfg", "[options.extras_require]\ntrain = numpy; deepspeed==0.18.6\n"),
        ("requirements/gpu.txt", "deepspeed==0.18.6"),
        ("deploy/requirements-gpu.in", "deepspeed==0.18.6"),
        ("pyproject.toml", '[tool.hatch.envs.train]\nextra-dependencies = ["deepspeed==0.18.6"]'),
        ("hatch.toml", '[envs.default]\ndependencies = ["deepspeed==0.18.6"]'),
        ("pyproject.toml", '[tool.pixi.feature.gpu.target.linux-64.dependencies]\ndeepspeed = "==0.18.6"'),
        ("pixi.toml", '[workspace]\n[pypi-dependencies]\ndeepspeed = {version = "==0.18.6"}\nnumpy = "*"'),
        (
            "pixi.lock",
            "version: 6\npackages:\n- pypi: https://example.org/deepspeed-0.18.6.tar.gz\n- pypi: .",
        ),
        ("pixi.lock", "packages:\n- conda: https://example.org/linux-64/deepspeed-0.18.6-cpu_0.conda\n"),
        ("environment.yml", "dependencies:\n- deepspeed=0.18.6"),
    ],
)
def test_a_folders_pins_are_found_and_none_of_its_code_runs(write, audit, name, text):
    write(f"app/{name}", text)
    found = statuses(audit, "app")
    assert {each["pin"] for each in found.values()} <= {"deepspeed==0.18.6", "deepspeed=0.18.6"}
    assert found["deepspeed-7981"]["status"] == "affected"
    assert not list(Path().rglob("it ran"))


@pytest.mark.parametrize(
    "line",
    [
        "pytorch==2.13.0",
        "-e git+https://github.com/pytorch/pytorch.git@main",
        "git+https://github.com/meta-pytorch/data",
        "https://github.com/pytorch/ignite/archive/refs/tags/v0.4.9.zip",
        "torch==2.7.0a0+ecf3bae40a.nv25.2",
        "torch==2.13.0.post1",
        "torch>=99",
    ],
)
def test_a_pin_that_probably_has_a_bug_fails_beside_a_clear_one(write, audit, line):
    assert audit(write("clear.txt", "datasets==5.2.0")).exit_code == 0
    assert audit(write("r.txt", f"datasets==5.2.0\n{line}")).exit_code == 1


def test_the_answer_opens_with_what_the_project_shows_signs_of_and_fits_a_screen(write, audit):
    write("app/requirements.txt", "deepspeed==0.18.6\ntorch\ntransformers\naccelerate\ntorchdata\ndatasets")
    write("app/configs/zero2.json", json.dumps(OFFLOAD))
    write("app/train.py", "TrainingArguments(label_smoothing_factor=0.1)")
    for place in ("tests", ".venv", "env/lib"):  # none of these is the project's training
        write(f"app/{place}/other.py", "fully_shard(model); get_state_dict(model)")
    write("app/env/pyvenv.cfg", "")
    outcome = audit("app")
    assert listed(outcome) == ["deepspeed-7981"]  # the newest transformers has no bug of smoothing
    assert "  Upgrade deepspeed to " in outcome.stdout
    assert len(outcome.stdout.splitlines()) < 40
    assert "offload_optimizer in app/configs/zero2.json" in audit("app", "-v").stdout
    write("app/requirements.txt", "transformers==4.57.6")
    assert listed(audit("app"))[0] == "transformers-46731"


def test_neither_the_lack_of_a_sign_nor_a_configuration_that_was_found_clears_a_bug(write, audit):
    write("app/requirements.txt", "deepspeed==0.20.4")
    write("app/zero2.json", json.dumps(OFFLOAD))
    assert audit("app").exit_code == 1
    assert statuses(audit, "app")["deepspeed-zero3-empty-parameter"]["can_trigger"] is None


def test_a_file_that_cannot_be_read_is_named_and_the_folder_is_not_called_clear(write, audit):
    write("app/requirements.txt", "datasets==5.2.0")
    write("app/environment.yml", "name: a game\nlevels: 3")
    assert audit("app").exit_code == 0
    write("app/gpu/requirements.txt", "torch = = 2")
    outcome = audit("app")
    assert (outcome.exit_code, outcome.stdout.startswith("Not audited: app/gpu/requirements.txt:1")) == (
        2,
        True,
    )


def test_a_folder_without_pins_or_past_the_limit_is_refused(write, audit, monkeypatch):
    write("app/train.py", "")
    assert "Add the output of `pip freeze`" in audit("app").stderr
    monkeypatch.setattr(project, "MAX_ENTRIES", 0)
    assert "more than the limit" in audit("app").stderr


def test_no_file_of_the_project_is_written_over(write, audit):
    pins = write("app/requirements.txt", "torch")
    assert (audit("app", "--json", pins).exit_code, pins.read_text()) == (2, "torch")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.json", '{"gradient_accumulation_steps": 8, "output_dir": "out", "deepspeed": "z3.json"}'),
        ("run.json", '{"gradient_accumulation_steps": 8, "deepspeed": {"zero_optimization": {"stage": 3}}}'),
        ("run.yaml", "learning_rate: 1e-4\ndeepspeed: z3.json"),
        ("run.yaml", "deepspeed:\n  train_batch_size: 8\n  zero_optimization:\n    stage: 3"),
    ],
)
def test_training_arguments_are_followed_to_their_deepspeed_settings(write, audit, name, text):
    write("configs/z3.json", '{"zero_optimization": {"stage": 3}}')
    found = statuses(audit, write("r.txt", "deepspeed==0.20.3"), "--config", write(f"configs/{name}", text))
    assert found["deepspeed-universal-first-group"]["can_trigger"]
    assert not found["deepspeed-step-at-start"]["can_trigger"]


def test_training_arguments_without_deepspeed_are_not_taken_for_stage_0(write, audit):
    arguments = write("run.json", '{"gradient_accumulation_steps": 8, "output_dir": "out"}')
    outcome = audit(write("r.txt", "deepspeed==0.20.3"), "--config", arguments)
    assert (outcome.exit_code, "has no `deepspeed`" in outcome.stderr) == (2, True)


@pytest.mark.parametrize(("sums", "can_trigger"), [("fp32", True), ("bf16", False)])
def test_zero1_that_sums_in_fp32_has_the_bugs_of_bf16_without_zero(write, audit, sums, can_trigger):
    settings = {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": sums}}
    found = statuses(
        audit, write("r.txt", "deepspeed==0.18.2"), "--config", write("z1.json", json.dumps(settings))
    )
    assert found["deepspeed-step-at-start"]["can_trigger"] is can_trigger


@pytest.mark.parametrize(
    ("beside", "status"),
    [
        ("accelerate==1.14.0", "affected"),
        ("accelerate==1.15.0", "clear"),
        ("accelerate>=1.15", "clear"),
        ("accelerate>1.14", "may be affected"),
        ("", "may be affected"),
    ],
)
def test_a_bug_of_a_pair_is_judged_by_the_pair(write, audit, beside, status):
    found = statuses(audit, write("r.txt", f"transformers==4.57.6\n{beside}"))
    assert found["transformers-40691"]["status"] == status


def test_what_upstream_calls_intended_is_named_and_is_not_open(write, audit):
    outcome = audit(
        write("r.txt", "accelerate==1.16.0"),
        "--feature",
        "unusual-calls",
        "--ignore",
        "accelerate-skip-twice-iterable",
    )
    assert (outcome.exit_code, "Intended by upstream: accelerate-4122\n" in outcome.stdout) == (0, True)
    shown = CliRunner().invoke(main, ["show", "accelerate-4122"]).stdout
    assert "upstream calls it intended" in shown
    assert "open as of" not in shown


def test_features_narrow_the_cases(write, audit):
    found = statuses(
        audit, write("r.txt", "torch==2.13.0\ndeepspeed==0.20.4"), "--feature", "fsdp2", "--feature", "zero3"
    )
    assert {"torch-139735", "torch-164929", "deepspeed-8158"} <= found.keys()
    assert not {"torch-143580", "deepspeed-7981"} & found.keys()
    names = CliRunner().invoke(main, ["list", "--feature", "offload"]).stdout.split()
    assert (names[0], "torch-139735" in names) == ("deepspeed-7981", False)
    assert "'fsdp2'" in audit("r.txt", "--feature", "fsdp3").stderr
