"""The whole engine, on real ranks, against a framework with planted faults."""

import _thread
import re
import shlex
import sys

import pytest

from distrepro.cli.hunt import run as hunt_command
from distrepro.hunting import search, triage
from distrepro.hunting.catalog import HuntFile
from distrepro.results import storage

pytestmark = pytest.mark.slow

SILENT = ("silent", {"bucket": 3, "overlap": True})
MENDS_SILENT = "def fix():\n    import pocket\n    pocket.FAULTS.discard('silent')"


def test_a_planted_fault_is_found_shrunk_and_reported_once(hunt, tmp_path):
    """It crashes with `clip`, and is silent without."""
    done = hunt("--examples", 200, "--seed", 1, faults="silent")
    assert (done.status, done.found()) == (1, [SILENT])
    (candidate,) = done.candidates
    assert candidate | {"command": ""} == {
        "hunt": "pocket",
        "package": "pocket",
        "version": "1.5",
        "kind": "silent",
        "options": SILENT[1],
        "detail": "rank 0 failed: AssertionError: the mean is wrong: 0.0, expected 0.5",
        "known": None,
        "also_known": [],
        "lead": None,
        "excuse": None,
        "command": "",
        "similar": [],
    }
    assert storage.load(tmp_path / "found.json") == []
    assert done.stdout.startswith("silent in pocket on pocket 1.5, ")
    assert candidate["command"] in done.stdout
    words = shlex.split(candidate["command"])[2:]
    again = hunt(*words, faults="silent")
    assert (again.status, again.found(), "Traceback" in again.stdout) == (1, [SILENT], True)
    assert hunt(*words).status == 0


def test_a_thousand_examples_of_sound_code_give_no_candidate(hunt):
    done = hunt("--examples", 1000, "--seed", 2)
    assert (done.status, done.candidates) == (0, [])
    counts = re.search(r"(\d+) passed, 0 failed, (\d+) refused by the framework, (\d+) did not", done.stdout)
    assert sum(map(int, counts.groups())) == 1000
    assert "does not support" not in done.stdout
    assert "never exercised: future (true); dormant\n" in done.stdout


def test_several_faults_are_told_apart_and_a_seed_repeats_at_any_width(hunt):
    faults = "silent assertion segfault three"
    first, second = (hunt("--examples", 200, "--seed", 3, "--jobs", jobs, faults=faults) for jobs in (1, 3))
    assert [kind for kind, _ in first.found()] == ["silent", "silent", "crash", "crash"]
    assert sorted(map(str, first.found())) == sorted(
        map(
            str,
            [
                SILENT,
                ("silent", {"ranks": 3, "mode": "split"}),
                ("crash", {"layout": "strided"}),  # a bare assertion of the framework's is no wrong answer
                ("crash", {"clip": True, "layout": "packed"}),
            ],
        )
    )
    assert first.found() == second.found()
    counts = [re.findall(r"\d+ (?:examples?|passed|failed|refused)", done.stdout) for done in (first, second)]
    assert counts[0] == counts[1]


def test_a_hang_is_survived(hunt, monkeypatch):
    monkeypatch.setattr(triage, "HANG_SECONDS", 0.5)
    done = hunt("--examples", 40, "--seed", 4, faults="hang")
    assert done.found() == [("hang", {"overlap": True, "layout": "sparse"})]
    assert "from 40 examples" in done.stdout


MISMATCHING = """
import torch
from distrepro.hunting.example import Hunt, Option

OPTIONS = {"mixed": Option(False, True, chance=1.0)}

def run(example):
    ones = torch.ones(2, dtype=torch.int32 if example["mixed"] and example.rank else torch.float32)
    torch.distributed.all_reduce(ones)

HUNT = Hunt(package="torch", options=OPTIONS, run=run)
"""


def test_a_mismatch_of_collectives_is_found_though_nothing_else_goes_wrong(
    hunt, hunts, tmp_path, monkeypatch
):
    (tmp_path / "mismatching.py").write_text(MISMATCHING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    hunts[:] = [HuntFile("mismatching", "mismatching", "torch")]
    done = hunt("--examples", 2, "--seed", 1)
    assert done.found() == [("hang", {"mixed": True})]
    assert done.candidates[0]["detail"].startswith("mismatch: rank 0 called all_reduce(float32[2]")


def test_an_interrupted_hunt_keeps_what_it_found(hunt, monkeypatch):
    def interrupt_at_the_first_find(message):
        if "silent:" in message:
            _thread.interrupt_main()

    monkeypatch.setattr(hunt_command, "note", interrupt_at_the_first_find)
    done = hunt("--seconds", 600, "--seed", 1, faults="silent")
    assert (done.status, done.found()[0]) == (130, SILENT)
    assert "with bucket=3, overlap=true" in done.stdout


def test_a_hang_that_begins_as_time_runs_out_is_a_candidate(hunt, monkeypatch):
    monkeypatch.setattr(triage, "HANG_SECONDS", 1)
    monkeypatch.setattr(search, "GRACE_SECONDS", 0.1)
    done = hunt("--seconds", 0.5, "--seed", 4, faults="always-hangs")
    assert (done.status, [kind for kind, _ in done.found()]) == (1, ["hang"])
    assert "the hunt ended before this was" in done.candidates[0]["detail"]


def test_an_example_that_had_to_be_cut_off_leaves_the_hunt_undecided(hunt, monkeypatch):
    monkeypatch.setattr(triage, "HANG_SECONDS", 600)
    monkeypatch.setattr(search, "OVERTIME_SECONDS", 0.1)
    done = hunt("--seconds", 1, "--seed", 4, faults="always-hangs")
    assert (done.status, done.candidates) == (2, [])
    assert "the first that was cut off: distrepro hunt pocket --example" in done.stdout


def test_an_endless_loop_is_a_hang(hunt, monkeypatch):
    monkeypatch.setattr(triage, "HANG_SECONDS", 0.2)
    assert hunt("--example", "{}", faults="spins").found() == [("hang", {})]


@pytest.mark.skipif(sys.platform != "linux", reason="it binds the ranks to one core")
def test_ranks_that_wait_for_a_processor_do_not_hang(hunt, monkeypatch):
    """They need a quarter of the time that they are allowed, and get a tenth of a core."""
    monkeypatch.setattr(triage, "HANG_SECONDS", 1.6 / triage.PATIENCE)
    done = hunt("--example", "{}", faults="crowded")
    assert (done.status, done.candidates) == (0, [])


def test_a_case_explains_the_candidate_that_its_fix_removes(hunt, write_case, tmp_path):
    write_case(tmp_path, "idle", "1 / 0", package="pocket", rest="def fix():\n    pass", imports="")
    write_case(tmp_path, "mends", "1 / 0", package="pocket", rest=MENDS_SILENT)
    write_case(tmp_path, "dies", "1 / 0", package="pocket", kind="crash", symptom="died: SIGSEGV")
    for path in tmp_path.glob("toy_*.py"):  # a fix runs its case's file
        path.write_text(re.sub("import torch.*", "", path.read_text()))
    done = hunt("--examples", 200, "--seed", 3, "--cases", tmp_path, faults="silent three segfault")
    known = {str(each["options"]): each["known"] for each in done.candidates}
    assert known == {
        str(SILENT[1]): "toy-mends",
        str({"ranks": 3, "mode": "split"}): None,
        str({"clip": True, "layout": "packed"}): "toy-dies",
    }


@pytest.mark.parametrize(("fix", "harm"), [("discard('three')", []), ("add('silent')", [SILENT])])
def test_guarding_finds_a_harmful_fix_and_no_fault_of_the_framework(hunt, write_case, tmp_path, fix, harm):
    path = write_case(tmp_path, "1", "1 / 0", package="pocket", rest=f"def fix():\n    pocket.FAULTS.{fix}")
    path.write_text(re.sub("import torch.*", "import pocket", path.read_text()))
    done = hunt("--guard-fixes", "--examples", 80, "--seed", 1, "--cases", tmp_path, faults="assertion")
    assert (done.status, done.found()) == (len(harm), harm)
    assert "failed without our fixes too" in done.stdout
    for candidate in done.candidates:
        assert candidate["detail"].startswith("with the fix for toy-1: ")
        assert hunt(*shlex.split(candidate["command"])[2:]).found() == harm


def test_guarding_no_fix_is_no_success(hunt):
    done = hunt("--guard-fixes", "--examples", 1)
    assert (done.status, "has a fix to guard" in done.stdout) == (2, True)


def test_a_fix_that_cannot_be_applied_loses_no_candidate(hunt, write_case, tmp_path):
    path = write_case(tmp_path, "1", "1 / 0", package="pocket", rest="def fix():\n    1 / 0")
    path.write_text(re.sub("import torch.*", "", path.read_text()))
    done = hunt("--examples", 60, "--seed", 1, "--cases", tmp_path, faults="silent")
    assert (done.found(), "a fix cannot be applied" in done.stderr) == ([SILENT], True)
    (harm,) = hunt("--guard-fixes", "--examples", 2, "--seed", 1, "--cases", tmp_path).candidates
    assert harm["detail"].startswith("with the fix for toy-1: rank 0 failed: ZeroDivisionError")


RACY_HUNT = """
import torch, torch.distributed as dist
from distrepro.hunting.example import Hunt, Option

OPTIONS = {"check_races": Option(False, True, chance=0.5), "early": Option(False, True, chance=0.5)}

def run(example):
    total = torch.ones(2)
    work = dist.all_reduce(total, async_op=True)
    if example["early"]:
        total.sum()
    work.wait()

HUNT = Hunt(package="pocket", options=OPTIONS, run=run)
"""


def test_a_hunt_can_turn_the_race_check_on(hunt, hunts, monkeypatch, tmp_path):
    (tmp_path / "racy_hunt.py").write_text(RACY_HUNT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    hunts[:] = [HuntFile("racy", "racy_hunt", "pocket")]
    done = hunt("--examples", 30, "--seed", 1, "--write-cases", tmp_path / "cases")
    assert done.found() == [("silent", {"check_races": True, "early": True})]
    assert done.candidates[0]["detail"].startswith("race: rank 0 read float32[2] with sum")
    (case,) = (tmp_path / "cases").glob("*.py")
    assert "check_races=True" in case.read_text()
