"""A result says what it ran with, and both its command and `repro` run that again."""

import shlex
from dataclasses import replace

import pytest

from distrepro.environments.builder import Environments
from distrepro.environments.repeating import pins_of
from distrepro.ranks.cluster import gpus
from distrepro.results import storage
from distrepro.results.model import Result

SEEN = Result("toy-1", "toy", "1.0", 2, "affected", "none", "")
SCRIPT = "import accelerate\nassert not accelerate.BAD, 'BUG'"


def test_a_command_repeats_the_dependency_that_decided_the_verdict(sandbox):
    sandbox.index.publish_torch("2.13.0+cpu")
    sandbox.index.publish("accelerate", "1.12.0", "BAD = True")
    sandbox.index.publish("toy", "1.0", requires=["accelerate"])
    script = sandbox.write("report.py", SCRIPT)
    (first,) = sandbox.distrepro("matrix", "toy", "--script", script, "--symptom", "BUG").results
    named = {"accelerate": "1.12.0", "numpy": "2.0", "torch": "2.13.0+cpu", "backend": "gloo"}
    assert (first["verdict"], named.items() <= first["environment"].items()) == ("affected", True)
    assert (
        "--with accelerate==1.12.0 --with numpy==2.0 --with torch==2.13.0 --backend gloo" in first["command"]
    )

    sandbox.index.publish("accelerate", "1.13.0", "BAD = False")
    for manifest in sandbox.cache.glob("manifests/*"):  # so that dependencies are resolved afresh
        manifest.unlink()
    again = sandbox.distrepro(*shlex.split(first["command"])[1:])
    assert again.verdicts() == {"1.0": "affected"}
    assert "installing" not in again.output


@pytest.mark.parametrize(
    ("environment", "required", "pins"),
    [
        ({"torch": "2.13.0+cu128", "toy": "1.0", "python": "3.11.7"}, [], ["torch==2.13.0"]),
        ({"numpy": "1.26.4", "with": "'numpy<2' other"}, [], ["other", "numpy==1.26.4"]),
        ({"torch": "2.6.0+cu118", "with": "torch==2.6.0+cu118"}, [], ["torch==2.6.0+cu118"]),
        ({"ray": "2.0", "with": "'ray@ file:///ray.whl'"}, [], ["ray@file:///ray.whl"]),
        ({"ray": "2.0"}, ["Ray[default]>=1"], ["ray[default]==2.0"]),
        ({"ray": "2.0"}, ["ray @ file:///ray.whl"], []),
        ({"ray": "3.0.dev0", "peft": "1.0+fork", "trl": "unknown"}, [], []),
    ],
)
def test_pins_ask_only_for_what_another_machine_can_install(environment, required, pins):
    assert [pin.replace(" ", "") for pin in pins_of(replace(SEEN, environment=environment), required)] == pins


def test_repro_takes_the_recorded_frameworks_but_todays_numpy(quick):
    for version, source in (("1.12.0", "total = len"), ("1.13.0", "total = sum")):
        quick.index.publish("accelerate", version, source)
    quick.index.publish("toy", "1.0", "from accelerate import total", requires=["accelerate"])
    environment = {"accelerate": "1.12.0", "torch": "2.13.0+cpu", "numpy": "1.0"}
    storage.save(quick.recorded / "toy.json", [replace(SEEN, version="1.0+cpu", environment=environment)])
    outcome = quick.distrepro("repro", "toy-1", "--recorded", quick.recorded)
    assert (outcome.status, outcome.verdicts()) == (0, {"1.0": "affected"})


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "visible_devices", lambda: ["GPU-a", "GPU-b"])
    monkeypatch.setattr(gpus, "has_nccl", lambda python: True)


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(
    ("recorded", "arguments", "backend", "world_size"),
    [
        ([("gloo", 2)], [], "gloo", 2),
        ([("nccl", 2)], [], "nccl", 2),
        ([("nccl", 2), ("gloo", 3), ("gloo", 2)], [], "gloo", 2),
        ([("gloo", 3)], [], "gloo", 3),
        ([("gloo", 3)], ["--backend", "auto", "--nproc", "2"], "nccl", 2),
    ],
)
def test_repro_runs_as_recorded_unless_told_otherwise(quick, recorded, arguments, backend, world_size):
    quick.index.publish_toys("bad")
    results = [replace(SEEN, environment={"backend": name}, world_size=size) for name, size in recorded]
    storage.save(quick.recorded / "toy.json", results)
    (result,) = quick.distrepro("repro", "toy-1", "--recorded", quick.recorded, *arguments).results
    assert (result["environment"]["backend"], result["world_size"]) == (backend, world_size)
    assert f"--backend {backend}" in result["command"]


@pytest.mark.parametrize(
    ("has_gpus", "backend", "cpu_only"),
    [(False, "auto", True), (True, "gloo", True), (True, "auto", False), (False, "nccl", False)],
)
def test_only_a_run_on_gloo_may_take_the_cpu_build(quick, monkeypatch, request, has_gpus, backend, cpu_only):
    def build(self, target, recipe, *rest):
        asked.append(recipe.cpu_only)
        return original(self, target, recipe, *rest)

    asked, original = [], Environments.build
    monkeypatch.setattr(Environments, "build", build)
    if has_gpus:
        request.getfixturevalue("two_gpus")
    quick.index.publish_toys("bad")
    quick.distrepro("matrix", "toy", "--backend", backend)
    assert asked == [cpu_only]
