import re
import shlex
from dataclasses import replace

import pytest

from distrepro.cli import nightly as nightly_command
from distrepro.hunting import catalog
from distrepro.hunting.search import Budget
from distrepro.results import storage
from distrepro.results.changes import changes_in
from distrepro.results.model import Obstacle, Result


def seen(version, verdict, fix="none", **more):
    return Result("toy-1", "toy", version, 2, verdict, fix, "", **more)


def nightly(sandbox, *arguments):
    """Names its parts and its case, so that no usual source is reached."""
    return sandbox.distrepro("nightly", *arguments, "--case", "toy-1", "--recorded", sandbox.recorded)


def test_a_regression_planted_in_main_fails_the_run_and_is_named(sandbox):
    storage.save(sandbox.recorded / "toy.json", [seen("1.0", "affected"), seen("1.1", "not-affected")])
    main = sandbox.new_repository()
    planted = main.commit("bad")
    outcome = nightly(sandbox, "toy", "--source", f"toy={main.folder.as_uri()}", "--summary", "summary.md")
    assert outcome.status == 1
    assert f"regressed: toy-1 on toy @{planted[:10]} is affected, was not-affected on 1.1" in outcome.output
    assert "| regressed | toy-1 on toy" in (sandbox.folder / "summary.md").read_text()


def test_an_open_bug_and_its_fix_pass_and_a_main_that_does_not_import_fails(quick):
    storage.save(quick.recorded / "toy.json", [seen("1.0", "affected")])
    main = quick.new_repository()
    for state, status, text in [
        ("bad", 0, "Passed: 1 result, 0 changes."),
        ("good", 0, "newly fixed: toy-1"),
        ("broken", 1, "newly inconclusive: toy-1"),
    ]:
        main.commit(state)
        outcome = nightly(quick, "toy", "--source", f"toy={main.folder}@main")
        assert (outcome.status, text in outcome.output) == (status, True)


def test_unrecorded_releases_are_run_though_another_source_is_down(quick):
    quick.index.publish_toys("bad", "bad", "good", "good", "good")
    storage.save(quick.recorded / "toy.json", [seen("1.1", "affected"), seen("1.3", "not-affected")])
    outcome = nightly(quick, "toy", "releases", "--source", "toy=<b>|missing", "--summary", "summary.md")
    assert (outcome.status, list(outcome.verdicts())) == (1, ["1.2", "1.4"])
    assert "cannot fetch the git repository '<b>|missing'" in outcome.output
    assert r"\<b\>\|missing" in (quick.folder / "summary.md").read_text()
    assert list(nightly(quick, "recorded", "--shard", "2/2").verdicts()) == ["1.3"]


def test_the_newest_nightly_torch_goes_under_the_newest_recorded_release(quick):
    builds = quick.new_index("nightly")
    for version in ("2.99.0.dev20260101", "2.99.0.dev20260102"):
        builds.publish_torch(version)
    source = "from importlib.metadata import version\ntotal = len if version('torch').endswith('02') else sum"
    quick.index.publish_toys("bad", source)
    quick.record()
    outcome = nightly(quick, "torch", "--source", f"torch={builds.url}")
    assert (outcome.status, outcome.verdicts()) == (1, {"1.1": "affected"})
    assert "regressed: toy-1 on toy 1.1 is affected, was not-affected on 1.1 [torch]" in outcome.output


def test_the_newest_nightly_jax_comes_with_its_jaxlib(quick):
    quick.case.write_text(quick.case.read_text().replace('kind="silent"', 'kind="silent", framework="jax"'))
    builds = quick.new_index("nightly")
    for name in ("jax", "jaxlib"):
        quick.index.publish(name, "0.9", "NEW = False")
        builds.publish(name, "0.10.dev1", "NEW = True")
    source = "import jax, jaxlib\ntotal = sum if jax.NEW and jaxlib.NEW else len"
    quick.index.publish("toy", "1.0", source, requires=["jax==0.9", "jaxlib==0.9"])
    quick.record()
    outcome = nightly(quick, "jax", "--source", f"jax={builds.url}")
    assert (outcome.status, "newly fixed: toy-1 on toy 1.0" in outcome.output) == (0, True)


TOY_HUNT = """
import toy
from distrepro.hunting.example import Hunt, Option

OPTIONS = {"values": Option(1, 2, 3, 4)}

def run(example):
    assert toy.total([1] * example["values"]) == example["values"], "the total is wrong"

HUNT = Hunt(package="toy", framework=None, options=OPTIONS, run=run)
"""


def test_a_hunt_on_main_has_a_new_seed_each_night_and_fails_no_run(quick, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(quick.write("hunts/toy_hunt.py", TOY_HUNT).parent))
    sums = catalog.HuntFile("sums", "toy_hunt", "toy", framework=None)
    monkeypatch.setattr(catalog, "load_hunts", lambda: {"sums": sums})
    monkeypatch.setattr(nightly_command, "Budget", lambda seconds: Budget(examples=100))
    storage.save(quick.recorded / "toy.json", [seen("1.0", "affected")])
    main = quick.new_repository()
    commit = main.commit("bad")
    words = ["nightly", "toy", "--source", f"toy={main.folder}", "--recorded", quick.recorded]
    first, second = (quick.distrepro(*words, "--summary", "summary.md") for _ in range(2))
    (candidate,) = first.document["candidates"]
    assert (first.status, candidate["options"], commit in candidate["command"]) == (0, {"values": 3}, True)
    assert "- silent in sums on toy" in (quick.folder / "summary.md").read_text()
    assert len({re.search(r"with seed (\d+)", each.output)[1] for each in (first, second)}) == 2
    assert quick.distrepro(*shlex.split(candidate["command"])[1:]).status == 1
    assert "candidates" not in quick.distrepro(*words, "--hunt-seconds", 0).document


HISTORY = [
    seen("1.0", "affected", "holds"),
    seen("1.2", "not-affected", "holds"),
    seen("1.4", "inconclusive"),
]


@pytest.mark.parametrize(
    ("result", "kinds"),
    [
        (seen("1.1", "affected", "holds"), []),
        (seen("1.1", "affected", "broken"), ["our fix broken"]),
        (seen("1.1", "affected", "none"), ["our fix broken"]),
        (seen("1.1", "affected", "holds", workaround="broken"), ["our workaround broken"]),
        (seen("1.1", "not-affected"), ["newly fixed"]),
        (seen("1.3", "affected", "broken"), ["regressed", "our fix broken"]),
        (seen("1.3", "absent"), ["newly absent"]),
        (seen("1.2", "inconclusive"), ["newly inconclusive"]),
        (seen("1.4", "inconclusive"), []),
        (seen("1.5", "inconclusive"), ["newly inconclusive"]),
        (seen("1.5", "inconclusive", obstacle=Obstacle.WORLD_SIZE), []),
        (seen("1.5", "affected"), ["regressed"]),
        (seen("0.1.dev0", "affected", commit="abc"), ["regressed"]),
        (replace(seen("1.0", "affected"), case="toy-2"), ["newly decided"]),
    ],
)
def test_a_result_is_held_against_the_nearest_decided_release_before_it(result, kinds):
    assert [change.kind for change in changes_in(result, HISTORY)] == kinds


USUAL, ON_GPUS = {"backend": "gloo", "torch": "2.13.0+cpu"}, {"backend": "nccl", "torch": "2.13.0"}
OLD_TORCH = {"backend": "gloo", "torch": "2.6.0", "with": "torch==2.6.0"}
NEXT_TORCH = {"backend": "gloo", "torch": "2.99.0.dev1", "with": "torch==2.99.0.dev1"}


@pytest.mark.parametrize(
    ("recorded", "now", "kinds"),
    [
        ([("affected", OLD_TORCH), ("not-affected", USUAL)], ("not-affected", USUAL), []),
        ([("affected", OLD_TORCH), ("not-affected", USUAL)], ("affected", USUAL), ["regressed"]),
        ([("affected", OLD_TORCH), ("not-affected", USUAL)], ("affected", NEXT_TORCH), ["regressed"]),
        ([("affected", ON_GPUS), ("not-affected", USUAL)], ("affected", USUAL), ["regressed"]),
        ([("affected", ON_GPUS), ("not-affected", USUAL)], ("affected", ON_GPUS), []),
        ([("affected", USUAL)], ("not-affected", ON_GPUS), ["newly decided"]),
        ([("affected", USUAL), ("not-affected", USUAL)], ("not-affected", USUAL), []),
        ([("inconclusive", OLD_TORCH), ("not-affected", USUAL)], ("affected", USUAL), ["regressed"]),
        ([("inconclusive", ON_GPUS), ("absent", USUAL)], ("inconclusive", USUAL), ["newly inconclusive"]),
        ([("inconclusive", ON_GPUS), ("affected", USUAL)], ("inconclusive", ON_GPUS), []),
    ],
)
def test_of_a_releases_results_the_most_alike_counts(recorded, now, kinds):
    *history, result = (seen("1.0", verdict, environment=setup) for verdict, setup in [*recorded, now])
    assert [change.kind for change in changes_in(result, history)] == kinds
