"""The judges on notes alone, where a real run could not be made to give them."""

import itertools
from dataclasses import replace

import pytest

from distrepro.vetting import notes
from distrepro.vetting.findings import KINDS, Check, Finding, combined, not_checked, passed
from distrepro.vetting.judges import known_bugs
from distrepro.vetting.judges.printed import difference
from distrepro.vetting.judges.spoiling import effect
from distrepro.vetting.plan import Plan
from distrepro.vetting.recording import Recording
from distrepro.vetting.script import Script


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("step 3 took 0.12s", "step 3 took 0.15s"),
        ("Memory: used = 3.1 GB, percent = 13.2%", "Memory: used = 3.2 GB, percent = 13.4%"),
        ("loss 1.5 max_mem: 310", "loss 1.5 max_mem: 320"),
        ("2026-01-02 10:11:12,345 loss 1.5", "2026-01-02 10:11:14,001 loss 1.5"),
        (
            "{'eval_runtime': '0.08', 'samples_per_second': 245}",
            "{'eval_runtime': '0.1', 'samples_per_second': 9}",
        ),
        ("Time  0.120 ( 0.130)\tLoss 1.5", "Time 10.125 ( 5.500)\tLoss 1.5"),
        (" 50%|###| 1/2 [00:01<00:01, 3.2it/s]", " 50%|###| 1/2 [00:02<00:02, 1.1it/s]"),
    ],
)
def test_the_time_and_the_memory_are_no_results(before, after):
    assert difference([before], [after]) is None


@pytest.mark.parametrize(
    "line",
    [
        "mem {memory} acc {result}",
        "step: 3  memory: {memory}GiB({memory}%)  accuracy: {result}",
        "{{'gpu_mem_peak': {memory}, 'eval_loss': {result}}}",
        "RAM used {memory}/80 GB | max_acc={result}",
    ],
)
def test_a_result_is_found_after_the_memory_on_its_line(line):
    before = [line.format(memory=3.1, result=0.5)]
    assert difference(before, [line.format(memory=3.2, result=0.5)]) is None
    assert difference(before, [line.format(memory=3.2, result=0.25)]).after == "0.25"


def test_a_result_is_found_beside_noise_on_its_line():
    befores, afters = (
        ["id 1 accuracy 0.50", "id 2 accuracy 0.50"],
        ["id 3 accuracy 0.25", "id 3 accuracy 0.25"],
    )
    assert difference(befores, afters) == ("id 1 accuracy 0.50", "0.50", "0.25")
    assert difference(befores, ["id 3 accuracy 0.50"] * 2) is None
    assert difference(["loss 1.5"], ["loss nan"]).after == "nan"


def test_a_doubt_outweighs_a_pass_and_a_mistake_a_note():
    said = [Finding("grad-scale", level, "a.py:1", "", "") for level in ("note", "mistake")]
    findings, checks = combined([*passed(*KINDS), *not_checked("why", "split-leak"), *said])
    assert findings == said[1:]
    assert [each for each in checks if each.outcome != "passed"] == [
        Check("split-leak", "not checked", "why"),
        Check("grad-scale", "failed"),
    ]


BUGS = [
    known_bugs.KnownBug(
        f"accelerate-{number}",
        "accelerate",
        "A bug",
        "its line",
        (),
        {"1.0": False, "1.2": True},
        {"1.0": "1.2"}.get,
    )
    for number in range(5)
]


def recording(plan, moved, version="1.0"):
    step = notes.Step(0, "a.py:3", 0.1, False, [], {}, [], 1, 1, [], None, None, False, [])
    said = [notes.Trained(0, "a.py:1", "SGD", []), step, notes.Weights(0, [], 0, [moved, moved])]
    return Recording(plan, [[*said, notes.Ended(True, {"accelerate": version}, [])]])


def experiments(run):
    """`run` gets a plan, and the number of runs that were made before."""
    made = []

    def again(plan, purpose, anew=False):
        if anew or all(each.plan != plan for each in made):
            made.append(run(plan, len(made)))
        return [each for each in made if each.plan == plan][-1]

    return again


def judged(moved, version="1.0"):
    again = experiments(lambda plan, _: recording(plan, moved(plan), version))
    return list(known_bugs.judge(again(Plan(1), ""), again, BUGS))


def test_the_patch_that_changes_the_weights_is_singled_out():
    finding, _ = judged(lambda plan: 2 if "accelerate-3" in plan.fixes else 1)
    assert finding.case == "accelerate-3"
    assert finding.remedy == "Upgrade accelerate to 1.2, or put this at the top of the script: its line"


def test_a_patch_that_only_rounds_otherwise_is_not_blamed():
    assert judged(lambda plan: 1.0001 if plan.fixes else 1) == passed("known-bug")


def test_a_patch_is_not_blamed_for_a_number_that_drifts_with_the_machine():
    def run(plan, earlier):
        return replace(recording(plan, 1), output=f"load {1 if not plan.fixes and earlier < 3 else 2}")

    again = experiments(run)
    assert list(known_bugs.judge(again(Plan(1), ""), again, BUGS)) == passed("known-bug")


@pytest.mark.parametrize("drifts_after", range(1, 8))
def test_spoilt_outputs_are_not_blamed_for_a_number_that_drifts_with_the_machine(drifts_after):
    def run(plan, earlier):
        said = [notes.PassStarted(0, "a.py:1", "", 0, 1, 0), notes.Forward(0, "a.py:2", False, 0, [], 0)]
        accuracy = 0.25 if plan.spoiled == [[0, 0, 0]] else 0.5
        return Recording(plan, [said], output=f"load {int(earlier >= drifts_after)} accuracy {accuracy}")

    again = experiments(run)
    clean = again(Plan(1), "")
    assert effect(clean, again, [[0, 0, 0]], "what counts").after == "0.25"
    assert effect(clean, again, [[1, 0, 0]], "what does not") is None


def test_a_patch_is_not_blamed_where_runs_differ_by_themselves():
    sizes = itertools.count(1)
    (check,) = judged(lambda plan: next(sizes))
    assert check.outcome == "not checked"


@pytest.mark.parametrize(
    ("version", "is_tried"), [("1.2", False), ("1.2+cpu", False), ("1.1", True), ("9", True)]
)
def test_a_patch_is_tried_unless_a_run_has_cleared_the_release(version, is_tried):
    found = judged(lambda plan: 2 if plan.fixes else 1, version)
    assert any(isinstance(each, Finding) for each in found) == is_tried


def test_patches_that_change_the_weights_only_together_are_no_pass():
    found = judged(lambda plan: 2 if {"accelerate-0", "accelerate-4"} <= set(plan.fixes) else 1)
    assert [each.outcome for each in found] == ["not checked"]


def test_only_libraries_that_come_before_a_change_of_the_environment_are_imported_early(tmp_path):
    (tmp_path / "datasets.py").write_text("import numpy")
    (tmp_path / "train.py").write_text(
        "import os, datasets, mine\nfrom transformers import Trainer\nos.environ['A'] = 'b'\nimport "
        "accelerate"
    )
    script = Script(str(tmp_path / "train.py"), False, ())
    assert script.libraries() == ["numpy", "transformers", "transformers:Trainer"]
