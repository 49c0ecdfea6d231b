import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrepro.matrix import recording
from distrepro.matrix.recording import update_recorded
from distrepro.results.merging import merge
from distrepro.results.model import Obstacle, Result

USUAL = {"backend": "gloo", "torch": "2.13.0+cpu"}
SEEN = Result(
    "toy-1", "toy", "1.0", 2, "affected", "none", "", digest="a", date="2026-01-01", environment=USUAL
)
OLD_TORCH = {"backend": "gloo", "torch": "2.6.0", "with": "torch==2.6.0"}
UNDECIDED = {"verdict": "inconclusive"}


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ({}, {"verdict": "not-affected"}, "old new"),
        ({}, {"verdict": "not-affected", "environment": OLD_TORCH}, "old new"),
        ({}, {"environment": OLD_TORCH}, "old new"),
        ({}, UNDECIDED, "old new"),
        ({"fix": "broken"}, {"fix": "holds"}, "old new"),
        ({"workaround": "broken"}, {"workaround": "holds"}, "old new"),
        ({}, {"digest": "edited", "environment": {"backend": "nccl"}}, "old new"),
        ({}, {"digest": "edited", "world_size": 3}, "old new"),
        ({}, {"detail": "on the other rank"}, "new"),
        ({}, {"fix": "holds"}, "new"),
        ({}, {"version": "1.0+cpu", "environment": {**USUAL, "torch": "2.13.0", "with": "torch"}}, "new"),
        ({"environment": OLD_TORCH}, {"verdict": "not-affected", "digest": "edited"}, "new"),
        ({}, {**UNDECIDED, "digest": "edited"}, "new"),
        ({"digest": "a" * 16}, {"verdict": "not-affected", "digest": "b" * 20}, "old new"),
        ({"digest": "a" * 16}, {"digest": "b" * 20}, "new"),
        ({"digest": "a" * 20}, {"verdict": "not-affected", "digest": "b" * 20}, "new"),
        ({**UNDECIDED, "date": "2026-01-02"}, {"verdict": "not-affected"}, "new"),
        ({**UNDECIDED, "obstacle": Obstacle.BUILD, "environment": {"with": "x"}}, {}, "new"),
        ({"inferred": True}, {"verdict": "not-affected"}, "new"),
        ({}, {"inferred": True}, "old"),
        ({"verdict": "not-affected"}, {**UNDECIDED, "obstacle": Obstacle.BUILD}, "old"),
        ({}, {**UNDECIDED, "digest": "edited", "obstacle": Obstacle.NO_GPU}, "old"),
    ],
)
def test_what_a_fresh_result_does_to_a_recorded_one(old, new, kept):
    results = {"old": replace(SEEN, **old), "new": replace(SEEN, **{"date": "2026-01-02", **new})}
    updated = update_recorded([results["old"]], [results["new"]])
    assert [name for name, result in results.items() if result in updated] == kept.split()


RUNS = st.lists(
    st.fixed_dictionaries(
        {
            "verdict": st.sampled_from(["affected", "not-affected", "absent", "inconclusive"]),
            "fix": st.sampled_from(["holds", "broken", "none"]),
            "environment": st.sampled_from([USUAL, OLD_TORCH, {"backend": "nccl"}]),
            "inferred": st.booleans(),
        }
    ),
    max_size=8,
)


@given(RUNS)
def test_recording_keeps_each_sighting_agrees_with_a_report_and_stops_growing(runs):
    def record_all(recorded, month):
        for day, run in enumerate(runs, 1):
            fresh = replace(SEEN, **run, date=f"2026-0{month}-0{day}", detail=f"{month} {day}")
            recorded = update_recorded(recorded, [fresh])
        return recorded

    def sightings(results):
        return {str(r["environment"]) for r in results if r["verdict"] == "affected" and not r["inferred"]}

    once = record_all([], 1)
    assert sightings(map(vars, once)) == sightings(runs)
    assert merge(once) == once
    twice = record_all(once, 2)
    assert len(record_all(twice, 3)) == len(twice)


def test_a_pass_on_another_torch_leaves_the_release_affected_and_repro_on_the_shared_one(quick):
    quick.index.publish_torch("2.6.0")
    source = "from importlib.metadata import version\ntotal = sum if version('torch') == '2.6.0' else len"
    quick.index.publish_toys(source, "good")
    for arguments in [(), ("--with", "torch==2.6.0"), ("--with", "torch==2.6.0", "--rerun"), ("--rerun",)]:
        quick.record(*arguments)
    recorded = json.loads((quick.recorded / "toy.json").read_text())["results"]
    assert sorted(r["verdict"] for r in recorded if r["version"] == "1.0") == ["affected", "not-affected"]
    assert len(recorded) == 4
    repeated = quick.distrepro("repro", "toy-1", "--recorded", quick.recorded)
    assert (repeated.status, {r["environment"]["torch"] for r in repeated.results}) == (0, {"2.13.0"})


def test_recording_merges_and_a_failed_run_loses_nothing(quick):
    quick.index.publish_toys("bad", "good")
    quick.record("--versions", "1.1")
    quick.record("--versions", "1.0")
    before = (quick.recorded / "toy.json").read_text()
    assert [result["version"] for result in json.loads(before)["results"]] == ["1.0", "1.1"]
    assert quick.record("--with", "no-such-helper").status == 2
    assert (quick.recorded / "toy.json").read_text() == before


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ('File "/my cache/release/0123456789abcdef-012345/toy/a.py", line 1', 'File "toy/a.py", line 1'),
        ("from 'x' (/srv/venv/lib/python3.11/site-packages/x/y.py)", "from 'x' (x/y.py)"),
        ("/usr/lib/python3.12/importlib/util.py:3", "importlib/util.py:3"),
        ("/home/me/distrepro/harness/distrepro/cases/steps.py", "distrepro/cases/steps.py"),
        ("cannot open /tmp/distrepro-a1/state.pt", "cannot open .../state.pt"),
        ("cc -I/home/me/include a.c", "cc -I.../include a.c"),
        ("cannot fetch `https://index.example/simple/toy/`", "cannot fetch `<address>`"),
        ("index.example refused; box:4242 box", "<host> refused; <host>:4242 box"),
        ("3/4 of isend/irecv/wait, a / b", "3/4 of isend/irecv/wait, a / b"),
    ],
)
def test_nothing_of_the_machine_is_recorded(text, public):
    given = replace(SEEN, detail=text, evidence=text, fix_detail=text, environment={"with": text})
    cleaned = recording.without_machine(given, ["index.example", "box"], ["/my cache"])
    assert {cleaned.detail, cleaned.evidence, cleaned.fix_detail, cleaned.environment["with"]} == {public}
