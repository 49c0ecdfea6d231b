import cProfile
import json
import pstats
import subprocess
import sys
from pathlib import Path

import pytest

from distrepro.audit.pins import read_pins
from distrepro.cases import catalog
from distrepro.results import storage
from distrepro.results.model import Result

CASE_FILE = '''"""A bug."""
CASE = Case(id="{}", package="deepspeed", title="It breaks", kind="crash", when="An empty parameter.",
            harm="Training never starts.", symptom="boom", link="https://example.org/1")
def control(): run()
def trigger(): run()
'''
FIX_LINE = 'import distrepro_fixes; distrepro_fixes.apply("deepspeed-8298")'
# Made-up results: only the id is real, so that the case has a bundled fix.
HISTORY = {
    "1.0": {"verdict": "inconclusive", "detail": "ImportError: no"},
    "1.1": {"verdict": "not-affected"},
    "1.2": {"verdict": "affected", "fix": "holds"},
    "1.3": {"verdict": "affected", "inferred": True},
    "1.4": {"verdict": "affected", "fix": "broken"},
    "1.9": {"verdict": "not-affected", "inferred": True},
    "1.10": {"verdict": "not-affected"},
    "1.11": {"verdict": "not-affected"},
    "2.0": {"verdict": "affected"},
    "2.1": {"verdict": "absent"},
}


def result(version, case="deepspeed-8298", **fields):
    return Result(case, "deepspeed", version, **{"world_size": 2, "fix": "none", "detail": "boom", **fields})


@pytest.fixture(autouse=True)
def _known_results(write, monkeypatch):
    monkeypatch.setattr(catalog, "BUNDLED", write("cases/a.py", CASE_FILE.format("deepspeed-8298")).parent)
    monkeypatch.setattr(storage, "RECORDED", Path("recorded"))
    storage.save(Path("recorded/deepspeed.json"), [result(v, **fields) for v, fields in HISTORY.items()])


@pytest.mark.parametrize(
    ("pin", "status", "verdict", "clear_in", "exit_code"),
    [
        ("==1.2", "affected", "affected", "1.10", 1),
        ("==1.2.0", "affected", "affected", "1.10", 1),
        ("==1.2+cu121", "affected", "affected", "1.10", 1),
        ("==2.0", "affected", "affected", "2.1", 1),
        ("==1.10", "clear", "not-affected", None, 0),
        ("==1.10+rocm6.2", "clear", "not-affected", None, 0),
        ("==2.1", "clear", "absent", None, 0),
        ("==1.3", "may be affected", "affected", "1.10", 1),
        ("==1.2+ab12cd3", "may be affected", "inconclusive", "1.10", 1),
        ("==1.11+ab12cd3", "not tested", "inconclusive", None, 2),
        ("==1.5+1234567", "may be affected", "inconclusive", "1.10", 1),
        ("==1.1.1", "may be affected", "inconclusive", "1.10", 1),
        ("==2.0.1a0+ecf3bae40a.nv25.2", "may be affected", "inconclusive", "2.1", 1),
        ("==2.1+ab12cd3", "may be affected", "inconclusive", "2.1", 1),
        (">2.0,<2.1", "may be affected", "inconclusive", "2.1", 1),
        (" @ git+https://example.org/x@v1.2", "may be affected", "inconclusive", "1.10", 1),
        ("==1.10+1234567", "not tested", "inconclusive", None, 2),
        ("==1.0", "not tested", "inconclusive", None, 2),
        ("==1.9", "not tested", "not-affected", None, 2),
        ("==1.10.1", "not tested", "inconclusive", None, 2),
        ("==1.10rc1", "not tested", "inconclusive", None, 2),
        ("==1.10.post1", "not tested", "inconclusive", None, 2),
        ("==9", "not tested", "inconclusive", None, 2),
        (" @ git+https://example.org/x@v1.10", "not tested", "inconclusive", None, 2),
        ("", "may be affected", "inconclusive", "2.1", 1),
        ("==1.*", "may be affected", "inconclusive", "1.10", 1),
        ("<1.2", "not tested", "inconclusive", None, 2),
        (">=1.9,<2", "not tested", "inconclusive", None, 2),
        (">=9", "not tested", "inconclusive", None, 2),
        ("~=1.10", "clear where tested", "inconclusive", None, 0),
    ],
)
def test_status_json_and_exit_code(write, audit, pin, status, verdict, clear_in, exit_code):
    outcome = audit(write("r.txt", f"deepspeed{pin}"), "--json", "out.json")
    [found] = storage.load(Path("out.json"))
    facts = found.extra["audit"]
    assert (facts["status"], found.verdict, facts["clear_in"]) == (status, verdict, clear_in)
    assert found.inferred == (pin in ("==1.3", "==1.9"))
    assert outcome.exit_code == exit_code
    assert f"1 with cases: 1 {status}\n" in outcome.stdout
    assert (facts["can_trigger"], facts["ignored"]) == (None, False)


def test_a_finding_gives_the_trigger_the_harm_the_upgrade_and_the_fix(write, audit):
    assert audit(write("r.txt", "numpy\ndeepspeed==1.2; os_name == 'nt'"), "-v").stdout.splitlines() == [
        "Known bugs, the worst first:",
        "  affected  crash  fixed by 1.10  deepspeed-8298: It breaks",
        "What to do:",
        "  Upgrade deepspeed to 1.10, which cures 1 bug.",
        "  If you cannot upgrade, distrepro_fixes.apply(ID) patches deepspeed-8298.",
        "",
        "affected  crash  fixed by 1.10  deepspeed-8298: It breaks",
        "    pinned      deepspeed==1.2",
        "    trigger     An empty parameter.",
        "    harm        Training never starts.",
        "    upstream    1.10 is the lowest later release that is clear; affected again in 2.0",
        f"    our patch   {FIX_LINE}",
        "    report      https://example.org/1",
        "",
        'deepspeed==1.2  (r.txt:2; os_name == "nt")',
        "  1 affected",
        "",
        "No cases, so nothing is known of: numpy",
        "2 packages read, 1 with cases: 1 affected",
        '"Clear" means clear of the known cases. `distrepro check` runs them on what you have installed.',
    ]


def test_a_fix_is_recommended_only_as_far_as_it_was_proven(write, audit):
    broken = audit(write("r.txt", "deepspeed==1.4"), "-v", "--json", "out.json").stdout
    assert "our patch   it is broken on 1.4" in broken
    assert FIX_LINE not in broken
    assert storage.load(Path("out.json"))[0].extra["audit"]["fix_line"] is None
    assert f"{FIX_LINE} # not proven" in audit(write("r.txt", "deepspeed==2.0"), "-v").stdout


def test_a_range_keeps_run_and_inferred_releases_apart(write, audit):
    text = audit(write("r.txt", "deepspeed<2"), "-v").stdout
    assert "it allows affected 1.2, 1.4; 1.3 (inferred to be affected, not run)" in text


def test_a_case_without_results_is_not_tested_beside_a_clear_one(write, audit):
    outcome = audit(
        write("r.txt", "deepspeed==1.10"), "-v", "--cases", write("own.py", CASE_FILE.format("deepspeed-2"))
    )
    assert "  not tested: 1.10 was never run\n      deepspeed-2\n" in outcome.stdout
    assert outcome.exit_code == 0


def test_own_results_count_and_a_sighting_at_any_size_outweighs_a_pass(write, audit):
    own = [result("1.10", verdict="affected", world_size=3), result("1.10", "script", verdict="affected")]
    storage.save(Path("own.json"), own)
    text = audit(write("r.txt", "deepspeed==1.10"), "-v", "--results", "own.json").stdout
    assert "affected  crash  fixed in 1.11  deepspeed-8298" in text
    assert (
        "script\n    pinned      deepspeed==1.10\n    seen        boom\n    upstream    no later release"
        in text
    )


def test_one_upgrade_is_named_for_several_bugs(write, audit):
    later = [result(v, "later", verdict="affected" if v != "1.11" else "not-affected") for v in HISTORY]
    new = [result("1.2", "new", verdict="not-affected"), result("1.11", "new", verdict="affected")]
    storage.save(Path("own.json"), [*later, *new])
    text = audit(write("r.txt", "deepspeed==1.2"), "--results", "own.json").stdout
    assert "Upgrade deepspeed to 1.11, which cures 2 bugs and brings new (unknown)." in text


def test_an_upgrade_goes_past_a_silent_bug_that_it_would_bring(write, audit):
    verdicts = {"1.2": "not-affected", "1.10": "affected", "1.11": "not-affected"}
    storage.save(Path("own.json"), [result(v, "passing", verdict=verdict) for v, verdict in verdicts.items()])
    text = audit(write("r.txt", "deepspeed==1.2"), "--results", "own.json").stdout
    assert "Upgrade deepspeed to 1.11, which cures 1 bug.\n" in text


def test_files_do_not_narrow_each_other(write, audit):
    assert audit(write("a.txt", "deepspeed==1.10"), write("b.txt", "deepspeed")).exit_code == 1


def test_a_project_without_covered_packages_has_nothing_to_act_on(write, audit):
    outcome = audit(write("r.txt", "numpy==2.0\n-e ."))
    assert (outcome.exit_code, outcome.stdout) == (
        0,
        "No cases, so nothing is known of: numpy\n"
        "1 package read, none with cases. The cases cover deepspeed.\n",
    )


def test_bad_input_leaves_earlier_files_intact(write, audit):
    earlier, pins = write("out.json", "earlier"), write("r.txt", "deepspeed==1.2")
    assert audit(pins, "gone.txt", "--json", earlier).exit_code == 2
    assert audit(pins, "--json", pins).exit_code == 2
    assert (earlier.read_text(), pins.read_text()) == ("earlier", "deepspeed==1.2")


def test_it_reads_a_pipe_with_no_socket_no_process_and_no_framework():
    program = """
import sys
def forbid(event, arguments):
    assert not event.startswith(("socket.connect", "socket.getaddr", "subprocess.", "os.fork")), event
    assert event != "import" or arguments[0] not in ("torch", "jax", "deepspeed", "accelerate"), arguments[0]
sys.addaudithook(forbid)
from distrepro.cli import main
main(["audit", "-", "--results", "recorded/deepspeed.json", "--json", "out.json"])
"""
    ran = subprocess.run([sys.executable, "-c", program], input=b"deepspeed==1.2", capture_output=True)
    assert (ran.returncode, ran.stderr) == (1, b"")
    assert "affected" in [entry["verdict"] for entry in json.loads(Path("out.json").read_text())["results"]]


@pytest.mark.parametrize(
    ("name", "head", "entry"),
    [
        ("r.txt", "", "p{}==1.0 \\\n --hash=sha256:ab\n"),
        ("l.txt", "Package Version\n", "p{} 1.0\n"),
        ("uv.lock", "version = 1\n", '[[package]]\nname = "p{}"\nversion = "1.0"\n'),
        ("environment.yml", "dependencies:\n", "- p{}=1.0\n"),
    ],
)
def test_work_grows_no_faster_than_the_file(write, name, head, entry):
    def calls(packages):
        path = write(name, head + "".join(map(entry.format, range(packages))))
        with cProfile.Profile() as profile:
            assert len(read_pins(path)) == packages
        return pstats.Stats(profile).total_calls

    calls(1)  # compiles the patterns
    assert calls(1000) <= 10.5 * calls(100)
