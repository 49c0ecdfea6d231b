"""What audit puts first, what it leaves to one line, and what sets its exit status."""

import json
import re
from pathlib import Path

import pytest
import yaml

from distrepro.cases import catalog, reading
from distrepro.reports.audit import MOST_NAMED
from distrepro.results import storage
from distrepro.results.model import Result

CASE_FILE = '''"""A bug."""
from distrepro.cases import Case
CASE = Case(id="{id}", package="{package}", title="It breaks", kind="{kind}", when="At times.", harm="Much.",
            symptom="boom", settings={settings}, workaround="Do less.")
def control(): run()
def trigger(): run()
'''
# Each is affected in 1.0 and 1.1. The last value is its verdict on 2.0.
CASES = {
    "deepspeed-1": ("crash", {"zero_optimization.stage": [1, 2]}, "not-affected"),
    "deepspeed-2": ("silent", {"zero_optimization.stage": [3]}, "affected"),
    "torch-1": ("hang", {}, "not-affected"),
    "torch-2": ("silent", {}, "affected"),
}
WORKAROUND_RUNS = {"1.0": "holds", "1.1": "broken", "2.0": ""}


@pytest.fixture(autouse=True)
def _known_cases(write, monkeypatch):
    results = []
    for case_id, (kind, settings, last) in CASES.items():
        package = case_id.partition("-")[0]
        text = CASE_FILE.format(id=case_id, package=package, kind=kind, settings=settings)
        write(f"cases/{case_id.replace('-', '_')}.py", text)
        for version, verdict in {"1.0": "affected", "1.1": "affected", "2.0": last}.items():
            tried = WORKAROUND_RUNS[version]
            results.append(Result(case_id, package, version, 2, verdict, "none", "boom", workaround=tried))
    for module in (catalog, reading):
        monkeypatch.setattr(module, "BUNDLED", Path("cases").resolve())
    monkeypatch.setattr(storage, "RECORDED", Path("recorded"))
    storage.save(Path("recorded/all.json"), results)
    Path(".git").mkdir()


@pytest.fixture
def stage(write):
    return lambda number: write(f"{number}.json", json.dumps({"zero_optimization": {"stage": number}}))


def in_json(key):
    return {result.case: result.extra["audit"][key] for result in storage.load(Path("out.json"))}


def test_a_line_a_bug_with_the_silent_ones_of_all_packages_first(write, audit):
    text = audit(write("r.txt", "deepspeed==1.1\ntorch==1.1+cpu")).stdout
    assert text.partition("\n\n")[0].splitlines() == [
        "Known bugs, the worst first:",
        "  affected  silent  open          deepspeed-2: It breaks",
        "  affected  silent  open          torch-2: It breaks",
        "  affected  hang    fixed in 2.0  torch-1: It breaks",
        "  affected  crash   fixed in 2.0  deepspeed-1: It breaks",
        "What to do:",
        "  Upgrade deepspeed to 2.0, which cures 1 bug.",
        "  Upgrade torch to 2.0, which cures 1 bug.",
        "  For deepspeed-2: no cure is known.",  # the workaround broke on 1.1
        "  For torch-2: no cure is known.",
    ]
    assert "At times." not in text


@pytest.mark.parametrize(
    ("pin", "run"),
    [
        ("==1.0", "it was run, and holds on 1.0"),
        ("==1.1", "it was run, and failed on 1.1"),
        ("==2.0", "not run on what you pin"),
        ("!=1.1", "not run on all that you pin"),
    ],
)
def test_the_detail_of_an_open_bug(write, audit, pin, run):
    text = audit(write("r.txt", f"torch{pin}"), "--verbose").stdout
    assert (
        "    upstream    open as of 2.0\n    our patch   none is bundled\n"
        f"    workaround  Do less. ({run})\n    report      no report found\n"
    ) in text


def test_a_package_in_several_extras_is_listed_once(write, audit):
    extras = 'a = ["torch>=1"]\nb = ["torch >= 1.0"]\nc = ["torch==2.0"]'
    pins = write("pyproject.toml", f"[project.optional-dependencies]\n{extras}")
    assert audit(pins).stdout.splitlines()[1:4] == [
        "  affected         silent  open          torch-2: It breaks",
        "  may be affected  hang    fixed in 2.0  torch-1: It breaks",
        "What to do:",
    ]
    assert (
        "torch>=1  (pyproject.toml; extra a or extra b)\ntorch==2.0  (pyproject.toml; extra c)\n"
        in audit(pins, "-v").stdout
    )


def test_a_release_beyond_the_record_has_its_open_bugs_and_is_not_tested_for_the_rest(write, audit):
    outcome = audit(pins := write("r.txt", "torch==9"))
    assert (outcome.exit_code, "  may be affected  silent  open  torch-2" in outcome.stdout) == (1, True)
    assert "Not tested: 1 case, such as torch-1 on torch==9: 9 was never run\n" in outcome.stdout
    assert "  not tested: 9 was never run\n      torch-1\n" in audit(pins, "-v").stdout


def test_packages_without_cases_are_named_up_to_a_limit(write, audit):
    names = [f"p{number:03}" for number in range(MOST_NAMED + 7)]
    pins = write("r.txt", "\n".join([*names, "torch==2.0"]))
    brief = " ".join(audit(pins).stdout.split())
    assert f"nothing is known of: {', '.join(names[:MOST_NAMED])} and 7 more" in brief
    assert re.findall(r"p\d{3}", audit(pins, "-v").stdout) == names


def test_what_a_configuration_cannot_trigger_is_folded(write, audit, stage):
    arguments = write("r.txt", "torch==2.0\ndeepspeed==1.1"), "--config", stage(2)
    brief, full = audit(*arguments, "--json", "out.json").stdout, audit(*arguments, "-v").stdout
    assert re.findall(r"(\S+): It breaks", brief) == ["torch-2", "deepspeed-1"]
    assert "\nRuled out by 2.json: 1 bug\n" in brief
    assert "    settings    zero_optimization.stage is 2\n" in full
    assert "  deepspeed-2: It breaks (silent); zero_optimization.stage is 2, and the bug needs 3\n" in full
    assert [case for case, can in in_json("can_trigger").items() if can is not True] == ["deepspeed-2"]


@pytest.mark.parametrize(
    ("pin", "stages", "exit_code"),
    [
        ("deepspeed==1.0", [0], 0),
        ("deepspeed==1.0", [3], 1),
        ("deepspeed==1.0", ["auto"], 1),
        ("deepspeed==1.0", [3, 0], 1),
        ("deepspeed==9", [3], 1),
        ("deepspeed==9", [2], 2),
        ("deepspeed==9", [0], 0),
        ("torch==1.0", [0], 1),
        ("deepspeed==1.0", [7], 2),
    ],
)
def test_only_what_can_be_triggered_sets_the_exit_status(write, audit, stage, pin, stages, exit_code):
    options = [word for number in stages for word in ("--config", stage(number))]
    assert audit(write("r.txt", pin), *options).exit_code == exit_code


def test_a_configuration_is_not_written_over(write, audit, stage):
    assert audit(write("r.txt", "torch"), "--config", stage(2), "--json", "2.json").exit_code == 2
    assert "zero_optimization" in Path("2.json").read_text()


def test_ignored_bugs_stay_in_sight_and_do_not_set_the_exit_status(write, audit):
    pins = write("deploy/r.txt", "torch==1.0")
    assert audit(pins, "--ignore", "torch-1").exit_code == 1
    write("pyproject.toml", '[tool.distrepro]\nignore = ["torch-2"]')
    outcome = audit(pins, "--ignore", "torch-1", "--json", "out.json")
    assert outcome.exit_code == 0
    assert outcome.stdout.splitlines()[:2] == [
        "Ignored by --ignore: torch-1",
        "Ignored by pyproject.toml: torch-2",
    ]
    assert in_json("ignored") == {"torch-1": True, "torch-2": True}
    assert set(in_json("status").values()) == {"affected"}


def test_one_projects_list_does_not_hide_anothers_bugs(write, audit):
    write("a/pyproject.toml", '[tool.distrepro]\nignore = ["torch-2"]')
    accepted, other = write("a/r.txt", "torch==2.0"), write("b/r.txt", "torch==2.0")
    assert (audit(accepted).exit_code, audit(accepted, other).exit_code) == (0, 1)


def test_a_list_above_the_repository_is_not_read(write, audit, monkeypatch):
    write("pyproject.toml", '[tool.distrepro]\nignore = ["torch-2"]')
    write("clone/.git", "gitdir: elsewhere")
    write("clone/r.txt", "torch==2.0")
    monkeypatch.setattr(storage, "RECORDED", Path("recorded").resolve())
    monkeypatch.chdir("clone")
    assert audit("r.txt").exit_code == 1


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (
            "",
            ["--ignore", "torhc-2"],
            "--ignore: cannot ignore the unknown case 'torhc-2'. Did you mean torch-2?",
        ),
        ('ignore = ["torch-9"]', [], "pyproject.toml: cannot ignore the unknown case 'torch-9'"),
        ('ignore = "torch-2"', [], "tool.distrepro.ignore must be a list"),
        ("ignore = [2]", [], "each entry of tool.distrepro.ignore must be a string"),
        ('ignored = ["torch-2"]', [], "has no key 'ignored'"),
        ("ignore = [", [], "not valid TOML"),
    ],
)
def test_a_mistake_in_what_to_ignore_is_an_error(write, audit, table, options, message):
    write("pyproject.toml", f"[tool.distrepro]\n{table}")
    outcome = audit(write("r.txt", "torch==2.0"), *options)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr


def test_the_hook_takes_files_of_pins_and_fails_on_a_bug(write, audit):
    [hook] = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    taken = ["requirements-gpu.txt", "a/requirements/b.txt", "uv.lock", "pylock.a.toml", "environment.yml"]
    others = ["pyproject.toml", "notes.txt", "yarn.lock", "requirements.md"]
    assert [name for name in taken + others if re.search(hook["files"], name)] == taken
    program, command, *options = hook["entry"].split()
    assert (program, command) == ("distrepro", "audit")
    assert audit(*options, write(taken[0], "torch==2.0")).exit_code == 1


def test_an_upgrade_weighs_the_bugs_of_features_that_were_not_asked_for(write, audit):
    for number, kind, feature in [(1, "hang", "ddp"), (2, "silent", "fsdp2")]:
        text = CASE_FILE.format(id=f"torch-{number}", package="torch", kind=kind, settings={})
        write(f"cases/torch_{number}.py", text.replace("symptom=", f'features=["{feature}"], symptom='))
    verdicts = {"0.9": ("affected", "absent"), "2.1": ("not-affected", "not-affected")}
    own = [
        Result(case_id, "torch", version, 2, verdict, "none", "boom")
        for version, both in verdicts.items()
        for case_id, verdict in zip(("torch-1", "torch-2"), both, strict=True)
    ]
    storage.save(Path("own.json"), own)
    text = audit(write("r.txt", "torch==0.9"), "--results", "own.json", "--feature", "ddp").stdout
    assert "Upgrade torch to 2.1, which cures 1 bug.\n" in text
    assert "torch-2" not in text
