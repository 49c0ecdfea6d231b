"""A team's own folder of cases, under pytest."""

import json
import re

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def cases(project, write_case):
    folder = project.folder / "cases"
    fixable = {"imports": "import toy", "trigger": "assert toy.WORKS, 'BUG'"}
    write_case(folder, "affected", **fixable, rest="def fix(): toy.WORKS = True")
    write_case(folder, "badly-fixed", **fixable, rest="def fix(): pass")
    write_case(folder, "badly-avoided", **fixable, rest="def workaround(): 1 / 0", workaround="Divide.")
    write_case(folder, "clear", "assert dist.get_world_size() == 3")
    write_case(folder, "absent", "1 / 0", component=["toy:Gone"])
    write_case(folder, "undecided", "1 / 0")
    write_case(folder, "uninstalled", "1 / 0", package="nowhere", imports="import nowhere")
    write_case(folder, "without-symptom", "1 / 0", symptom=None)
    return folder


@pytest.mark.parametrize("arguments", [(), ("-n", "2")], ids=["alone", "xdist"])
def test_verdicts_as_outcomes(project, cases, toy, arguments):
    run = project.run(
        "--nproc=3",
        "--repro-json=out/found.json",
        "cases",
        *arguments,
        env={"PYTHONPATH": str(toy), "CUDA_VISIBLE_DEVICES": ""},
    )
    assert run.outcomes() == {
        "toy-affected": "xfailed",
        "toy-badly-fixed": "failed",
        "toy-badly-avoided": "failed",
        "toy-clear": "passed",
        "toy-absent": "skipped",
        "toy-undecided": "failed",
        "toy-uninstalled": "skipped",
        "malformed": "failed",
    }
    assert "pip install nowhere" in run.tests["toy-uninstalled"].text
    assert "toy_without_symptom.py is not a valid case: it has no symptom" in run.tests["malformed"].text
    row = next(line for line in run.output.splitlines() if line.startswith("toy-affected"))
    assert re.fullmatch(r"toy-affected +toy 1.5 +affected +holds +none +rank \d failed: .*: BUG", row)
    stored = json.loads((project.folder / "out/found.json").read_text())
    assert (stored["format"], len(stored["results"])) == (1, 7)
    expected = {
        "case": "toy-affected",
        "version": "1.5",
        "world_size": 3,
        "verdict": "affected",
        "fix": "holds",
    }
    assert expected.items() <= stored["results"][1].items()
    assert stored["results"][1]["command"].startswith("pytest --nproc 3 --ranks-backend gloo ")


def test_failing_on_affected_and_naming_files(project, cases, toy):
    project.write("test_it.py", "import pytest\n@pytest.mark.ranks(framework=None)\ndef test_beside(): pass")
    files = ["test_it.py", "cases/toy_affected.py", "cases/toy_uninstalled.py"]
    run = project.run("--fail-on-affected", *files, env={"PYTHONPATH": str(toy), "CUDA_VISIBLE_DEVICES": ""})
    assert run.outcomes() == {"test_beside": "passed", "toy-affected": "failed", "toy-uninstalled": "skipped"}
    assert run.tests["toy-affected"].text.startswith("toy 1.5 is affected: rank ")
