import json
import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrepro.matrix import recording, scheduler
from distrepro.matrix.recording import update_recorded
from distrepro.matrix.releases import WIDEST_GAP, next_places
from distrepro.results import storage
from distrepro.results.model import Obstacle, Result

SCRIPT = """
import toy
import torch.distributed

torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
assert toy.total([1, 2, 4]) == 7, "BUG: short"
"""


def test_real_ranks_give_each_release_its_verdict_and_repro_repeats_both_sides(sandbox):
    sandbox.index.publish_toys("gone", "bad", "broken", "good", "good")
    outcome = sandbox.record("--jobs", 1)
    assert outcome.status == 0
    assert list(outcome.verdicts().values()) == ["absent", "affected", "inconclusive", *["not-affected"] * 2]
    assert "absent 1.0, affected 1.1, inconclusive 1.2, fixed by 1.3" in outcome.output
    recorded = (sandbox.recorded / "toy.json").read_text()
    assert "half a refactoring" in recorded
    assert str(sandbox.folder) not in recorded

    repeated = sandbox.distrepro("repro", "toy-1", "--recorded", sandbox.recorded, "--jobs", 1)
    assert (repeated.status, repeated.verdicts()) == (0, {"1.1": "affected", "1.3": "not-affected"})
    assert "(saved)" not in repeated.output


def test_a_torchrun_script_runs_unchanged_and_its_command_repeats_it(sandbox):
    sandbox.index.publish_toys("bad", "good")
    script = sandbox.write("a 'report'.py", SCRIPT)
    outcome = sandbox.distrepro(
        "matrix", "toy", "--script", script, "--symptom", "BUG: short|$(false);", "--nproc", 1
    )
    assert outcome.verdicts() == {"1.0": "affected", "1.1": "not-affected"}
    program, *words, rerun = shlex.split(outcome.results[0]["command"])
    assert (program, rerun) == ("distrepro", "--rerun")
    assert sandbox.distrepro(*words).results == outcome.results[:1]


def test_only_what_is_new_edited_or_inconclusive_runs_again(quick):
    def run(*arguments):
        quick.runs.clear()
        quick.distrepro("matrix", "toy", *arguments)
        return sorted(version for _, version in quick.runs)

    quick.index.publish_toys("bad", "broken", "good")
    assert run("--versions", "<1.2") == ["1.0", "1.1"]
    assert run() == ["1.1", "1.2"]
    assert run("--versions", "1.0", "--nproc", 3) == ["1.0"]
    assert run("--versions", "1.0", "--rerun") == ["1.0"]
    quick.case.write_text(quick.case.read_text() + "# a comment\n")
    assert run() == ["1.1"]
    quick.case.write_text(quick.case.read_text() + "CHANGED = True\n")
    assert run() == ["1.0", "1.1", "1.2"]
    for saved in quick.cache.glob("results/*.json"):
        saved.write_text('{"format": 1, "resu')
    assert run("--versions", "1.0") == ["1.0"]


def test_an_interrupted_run_resumes_and_a_finished_one_opens_no_runner(quick, monkeypatch):
    class Interrupted(scheduler.CaseRunner):
        def run(self, *arguments, **keywords):
            if len(quick.runs) == 2:
                raise KeyboardInterrupt
            return super().run(*arguments, **keywords)

    quick.index.publish_toys("bad", "good", "bad")
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "CaseRunner", Interrupted)
        assert quick.distrepro("matrix", "toy", "--jobs", 1).status == 130
    resumed = quick.distrepro("matrix", "toy")
    assert len(quick.runs) == 3
    assert "affected 1.0, fixed in 1.1, affected again 1.2" in resumed.output
    monkeypatch.setattr(scheduler, "CaseRunner", None)
    assert quick.distrepro("matrix", "toy").results == resumed.results


def test_a_verdict_on_another_version_does_not_count(quick, monkeypatch):
    class Shadowed(scheduler.CaseRunner):
        def run(self, *arguments, **keywords):
            return (replace(result, version="0.5") for result in super().run(*arguments, **keywords))

    monkeypatch.setattr(scheduler, "CaseRunner", Shadowed)
    quick.index.publish_toys("good")
    outcome = quick.distrepro("matrix", "toy")
    assert (outcome.status, outcome.verdicts()) == (2, {"1.0": "inconclusive"})
    assert "the ranks imported toy 0.5, not 1.0" in outcome.output


def test_shards_cover_each_release_once_without_yanked_ones_or_pre_releases(quick):
    quick.index.publish_toys("bad", "good")
    quick.index.publish("toy", "1.2", "good", yanked=True)
    quick.index.publish("toy", "2.0rc1", "good")
    shards = [quick.distrepro("matrix", "toy", "--shard", f"{number}/3") for number in (1, 2, 3)]
    assert [(shard.status, list(shard.verdicts())) for shard in shards] == [
        (0, ["1.0"]),
        (0, ["1.1"]),
        (0, []),
    ]
    assert list(quick.distrepro("matrix", "toy", "--versions", "1.2").verdicts()) == ["1.2"]


def test_a_search_keeps_inferred_releases_apart(quick):
    quick.index.publish_toys(*["bad"] * 5, *["good"] * 4)
    outcome = quick.distrepro("matrix", "toy", "--search")
    assert list(outcome.verdicts().values()) == ["affected"] * 5 + ["not-affected"] * 4
    run = [result["version"] for result in outcome.results if not result.get("inferred")]
    assert run == sorted(version for _, version in quick.runs) == ["1.0", "1.4", "1.5", "1.6", "1.8"]
    assert "affected 1.0 to 1.4 (3 inferred, not run), fixed in 1.5" in outcome.output


@given(
    st.lists(
        st.tuples(st.sampled_from(["affected", "not-affected", "inconclusive"]), st.integers(WIDEST_GAP, 30)),
        min_size=1,
        max_size=5,
    )
)
def test_a_search_finds_every_range_as_long_as_its_widest_gap(spans):
    truth, known = [verdict for verdict, length in spans for _ in range(length)], {}
    while places := next_places(known, len(truth)):
        known |= {place: truth[place] for place in places}
    for place in set(range(len(truth))) - set(known):
        assert truth[place] == known[max(p for p in known if p < place)] != "inconclusive"


def test_recording_merges_and_a_failed_run_loses_nothing(quick):
    quick.index.publish_toys("bad", "good")
    quick.record("--versions", "1.1")
    quick.record("--versions", "1.0")
    before = (quick.recorded / "toy.json").read_text()
    assert [result["version"] for result in json.loads(before)["results"]] == ["1.0", "1.1"]
    assert quick.record("--with", "no-such-helper").status == 2
    assert (quick.recorded / "toy.json").read_text() == before


SEEN = Result("toy-1", "toy", "1.0", 2, "affected", "none", "", digest="a")


@pytest.mark.parametrize(
    ("change", "replaces"),
    [
        ({"verdict": "not-affected"}, True),
        ({"verdict": "inconclusive"}, False),
        ({"verdict": "inconclusive", "digest": "edited"}, True),
        ({"verdict": "inconclusive", "digest": "edited", "obstacle": Obstacle.NO_GPU}, False),
        ({"inferred": True}, False),
    ],
)
def test_a_recorded_result_gives_way_only_to_one_that_knows_as_much(change, replaces):
    fresh = replace(SEEN, **change)
    assert update_recorded([SEEN], [fresh]) == [fresh if replaces else SEEN]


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


@pytest.mark.parametrize(
    ("state", "status", "message"),
    [
        ("good", 1, "toy-1 on toy 1.0 is not-affected, and was recorded as affected"),
        ("broken", 1, "toy-1 on toy 1.0 is inconclusive"),
        (None, 2, "toy-1 has no affected release on record"),
    ],
)
def test_repro_fails_unless_it_sees_what_was_recorded(quick, state, status, message):
    quick.index.publish_toys(state or "good")
    storage.save(quick.recorded / "toy.json", [SEEN] if state else [])
    outcome = quick.distrepro("repro", "toy-1", "--recorded", quick.recorded)
    assert (outcome.status, message in outcome.output) == (status, True)


@pytest.mark.parametrize(("fix", "status"), [("holds", 0), ("broken", 1), ("none", 1)])
def test_repro_fails_unless_the_fix_holds(quick, monkeypatch, fix, status):
    class WithFix(scheduler.CaseRunner):
        def run(self, *arguments, **keywords):
            return (replace(result, fix=fix) for result in super().run(*arguments, **keywords))

    monkeypatch.setattr(scheduler, "CaseRunner", WithFix)
    quick.case.write_text(quick.case.read_text() + "def fix():\n    toy.total = sum\n")
    quick.index.publish_toys("bad")
    storage.save(quick.recorded / "toy.json", [SEEN])
    assert quick.distrepro("repro", "toy-1", "--recorded", quick.recorded).status == status
