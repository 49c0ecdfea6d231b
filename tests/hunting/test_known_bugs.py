"""What `distrepro hunt` says of bugs that it has met before, and of those that need an odd model."""

from dataclasses import replace
from pathlib import Path

import pytest

from distrepro.audit.ignoring import ignored_for
from distrepro.cases.catalog import load_catalog
from distrepro.cli import hunt as hunt_command
from distrepro.hunting.candidates import Candidate
from distrepro.hunting.catalog import HuntFile, load_hunts
from distrepro.hunting.configurations.plans import Plan, Use
from distrepro.hunting.known.leads import Lead
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.report import HuntReport
from distrepro.reports.hunts import print_reports

OVERLAP = Lead(
    id="pocket/overlap",
    what="A bucket loses a value.",
    release="1.5",
    example={"bucket": 3, "overlap": True},
    needs={"bucket": [3, 4, 5], "overlap": []},
)
SEARCH = ("--examples", 60, "--seed", 1)


@pytest.fixture
def with_lead(hunts, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    hunts[:] = [replace(hunts[0], leads=[OVERLAP])]


@pytest.mark.usefixtures("with_lead")
def test_a_known_bug_takes_a_line_and_fails_the_command_until_it_is_accepted(hunt):
    done = hunt(*SEARCH, faults="silent")
    assert done.stdout.splitlines()[:4] == [
        "Nothing new was found.",
        "Known bugs (`--ignore ID` accepts one):",
        "  silent  pocket/overlap (pocket 1.5): A bucket loses a value. It needs bucket=3, overlap=true.",
        "",
    ]
    assert (done.status, [(each["known"], each["lead"]) for each in done.candidates]) == (
        1,
        [(None, OVERLAP.id)],
    )
    accepted = hunt(*SEARCH, "--ignore", OVERLAP.id, faults="silent")
    assert (accepted.status, "(pocket 1.5, ignored)" in accepted.stdout) == (0, True)


@pytest.mark.usefixtures("with_lead")
def test_what_a_project_has_accepted_hides_nothing_new(hunt):
    Path("pyproject.toml").write_text('[tool.distrepro]\nignore = ["pocket/overlap"]')
    done = hunt(*SEARCH, faults="silent assertion")
    assert (done.status, [each["excuse"] for each in done.candidates]) == (1, [None, "ignored"])
    assert done.stdout.startswith("crash in pocket on pocket 1.5")
    mistyped = hunt(*SEARCH, "--ignore", "pocket/overlop")
    assert (mistyped.status, "Did you mean pocket/overlap?" in mistyped.stderr) == (2, True)


def test_a_bug_that_shows_in_two_ways_takes_one_line_with_the_worse(capsys):
    report = HuntReport(HuntFile("pocket", "pocket_hunt", "pocket"), 1, "1.5")
    report.findings.candidates = [
        Candidate(ExampleOutcome({"bucket": bucket, "overlap": True}, kind), known=(OVERLAP,))
        for bucket, kind in ((3, "crash"), (4, "silent"))
    ]
    print_reports([report])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if OVERLAP.id in line] == [
        "silent"
    ]


def test_an_entry_has_a_case_or_an_id_that_audit_accepts_too(tmp_path):
    leads, cases = [lead for hunt in load_hunts().values() for lead in hunt.leads], load_catalog().cases
    ids = [lead.id for lead in leads if lead.id]
    assert [lead.what for lead in leads if bool(lead.id) == (lead.case in cases)] == []
    assert [lead.what for lead in leads if lead.sometimes and not lead.fails] == []
    assert list(ignored_for(tmp_path / "requirements.txt", ids, cases)) == ids


@pytest.fixture
def configured(hunt, monkeypatch, tmp_path):
    """Tries a file that sets pocket's bucket to 3, and its overlap as given."""

    def run(overlap, faults):
        uses = [Use(("pocket",), "bucket", 3), Use(("pocket",), "overlap", overlap)]
        monkeypatch.setattr(hunt_command, "plan_for", lambda configuration: Plan(["pocket"], implied=uses))
        (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
        return hunt("--config", tmp_path / "ds.json", "--examples", 90, "--seed", 1, faults=faults)

    return run


def test_a_failure_that_needs_an_odd_model_is_listed_apart(configured):
    done = configured(False, "assertion")
    assert (done.status, done.found()) == (0, [("crash", {"bucket": 3, "layout": "strided"})])
    assert done.stdout.startswith("To check your own model and loop, run `distrepro vet`")
    assert "do not count against the file:\n  crash   only with layout=strided: " in done.stdout
    assert done.stdout.splitlines()[-1].startswith("No fault was found in ")


def test_a_failure_of_ordinary_training_decides_the_verdict(configured):
    done = configured(True, "silent")
    assert (done.status, done.stdout.startswith("silent in pocket")) == (1, True)
    assert done.stdout.splitlines()[-1].startswith("This configuration may not train correctly")


def test_what_only_the_cpu_gets_wrong_is_no_fault_of_the_file(configured, hunts):
    hunts[:] = [replace(hunts[0], leads=[replace(OVERLAP, cpu_only=True)])]
    done = configured(True, "silent")
    assert (done.status, "only on CPU: pocket/overlap" in done.stdout) == (2, True)
    assert done.stdout.splitlines()[-1].startswith("Nothing is known")
