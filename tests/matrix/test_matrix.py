import errno
import json
import py_compile
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distrepro
from distrepro import frameworks
from distrepro.matrix import scheduler
from distrepro.matrix.releases import WIDEST_GAP, next_places

pytestmark = pytest.mark.slow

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


def test_an_interrupted_run_resumes_and_a_finished_one_runs_nothing(quick, monkeypatch):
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
    monkeypatch.setattr(scheduler.CaseRunner, "run", None)
    assert quick.distrepro("matrix", "toy").results == resumed.results


def test_a_verdict_on_another_version_does_not_count(quick, monkeypatch):
    class Shadowed(scheduler.CaseRunner):
        def run(self, *arguments, **keywords):
            return replace(super().run(*arguments, **keywords), version="0.5")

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


def test_a_clone_beside_a_script_gets_no_verdict_and_none_is_saved(sandbox):
    sandbox.index.publish_toys("good")
    script = sandbox.write("report.py", "import toy\nassert toy.total([1, 2, 4]) == 7, 'BUG'")
    clone = sandbox.write("toy.py", "total = len")
    beside = sandbox.distrepro("matrix", "toy", "--script", script, "--symptom", "BUG")
    assert (beside.status, beside.verdicts()) == (2, {"1.0": "inconclusive"})
    assert f"toy comes from {clone}" in beside.output
    assert not list(sandbox.cache.glob("results/*.json"))
    clone.unlink()
    alone = sandbox.distrepro("matrix", "toy", "--script", script, "--symptom", "BUG")
    assert alone.verdicts() == {"1.0": "not-affected"}


def test_pythonpath_cannot_replace_a_framework_that_was_installed_for_the_release(sandbox, monkeypatch):
    sandbox.index.publish("accelerate", "1.12.0")
    sandbox.index.publish("toy", "1.0", "import accelerate", requires=["accelerate"])
    clone = sandbox.write("clone/accelerate.py", "")
    monkeypatch.setenv("PYTHONPATH", str(clone.parent))
    outcome = sandbox.distrepro("matrix", "toy", "--script", sandbox.write("a.py", ""), "--symptom", "BUG")
    assert outcome.verdicts() == {"1.0": "inconclusive"}
    assert f"accelerate comes from {clone}" in outcome.output


LAZY = """
def total(values):
    try:
        import helper
        from helper import add
    except Exception as error:
        raise RuntimeError("Failed to import a part, because of the following error:") from error
    return add(values[:2])
"""


@pytest.mark.parametrize("today", ["", "None.add"], ids=["a name has gone", "it raises"])
def test_a_dependency_that_is_imported_late_is_tried_as_of_the_releases_day(sandbox, today):
    sandbox.index.publish("helper", "1.0", "add = sum", date="2024-01-01")
    sandbox.index.publish("helper", "2.0", today, date="2026-01-01")
    sandbox.index.publish("toy", "1.0", LAZY, requires=["helper"])
    script = sandbox.write("report.py", "import toy\nassert toy.total([1, 2, 4]) == 7, 'BUG'")
    (result,) = sandbox.distrepro("matrix", "toy", "--script", script, "--symptom", "BUG").results
    assert (result["verdict"], result["environment"]["dependencies"]) == ("affected", "as of 2025-01-01")


def test_a_script_gets_all_that_the_release_declares_and_a_case_the_short_list(sandbox, monkeypatch):
    toy = frameworks.Package("toy", short_requirements={"1.0": "listed"})
    monkeypatch.setattr(
        frameworks, "package", lambda name, real=frameworks.package: toy if name == "toy" else real(name)
    )
    sandbox.index.publish("listed", "1.0")
    sandbox.index.publish("declared", "1.0")
    sandbox.index.publish("toy", "1.0", "gone", requires=["declared"])
    sandbox.distrepro("matrix", "toy")
    assert not list(sandbox.cache.glob("dependencies/**/declared.py"))
    # Without the dependency this passes, which no fallback would mend.
    source = "import importlib.util, listed\nassert not importlib.util.find_spec('declared'), 'BUG'"
    words = ["--script", sandbox.write("report.py", source), "--symptom", "BUG", "--nproc", 1]
    assert sandbox.distrepro("matrix", "toy", *words).verdicts() == {"1.0": "affected"}


def test_the_progress_line_and_the_table_both_show_why_nothing_was_decided(sandbox):
    sandbox.index.publish_toys("good")
    script = sandbox.write(
        "report.py", "raise RuntimeError('See below.\\n' + 'Words. ' * 200 + '\\nTheCause')"
    )
    output = sandbox.distrepro("matrix", "toy", "--script", script, "--symptom", "BUG").output
    assert output.count("TheCause") == 2


def test_results_are_written_though_the_cache_has_no_room(quick, monkeypatch):
    def is_full(action):
        def refuse(path, *arguments, **keywords):
            if quick.cache in path.parents and not path.is_dir():
                raise OSError(errno.ENOSPC, "No space left on device")
            return action(path, *arguments, **keywords)

        return refuse

    quick.index.publish_toys("bad", "good")
    quick.distrepro("matrix", "toy")
    quick.index.publish("toy", "1.2", "good")  # there is no room to install this one
    monkeypatch.setattr(Path, "mkdir", is_full(Path.mkdir))
    monkeypatch.setattr(Path, "replace", is_full(Path.replace))
    outcome = quick.distrepro("matrix", "toy", "--rerun")
    assert (outcome.status, list(outcome.verdicts().values())) == (
        0,
        ["affected", "not-affected", "inconclusive"],
    )
    assert outcome.output.count("results cannot be saved") == 1


def test_a_component_is_misspelt_unless_some_release_has_it(sandbox):
    sandbox.index.publish_toys("totals = sum", "gone", "good")
    sandbox.case.write_text(sandbox.case.read_text().replace("kind=", "world_sizes=[1], kind="))
    alone = sandbox.distrepro("matrix", "toy", "--nproc", 1, "--versions", "<1.2")
    assert (alone.status, alone.verdicts()) == (2, {"1.0": "inconclusive", "1.1": "absent"})
    assert (
        "error: toy-1: correct its `component`: there is no toy:total. Did you mean toy:totals?"
        in alone.output
    )
    renamed = sandbox.distrepro("matrix", "toy", "--nproc", 1)
    assert (renamed.status, list(renamed.verdicts().values())) == (0, ["absent", "absent", "not-affected"])


def test_a_component_that_no_release_has_is_an_error(sandbox):
    sandbox.index.publish_toys("gone")
    assert sandbox.distrepro("matrix", "toy").status == 2
    sandbox.index.publish("toy", "1.1", "good")
    outcome = sandbox.distrepro("matrix", "toy", "--versions", "1.0")
    assert (outcome.status, outcome.verdicts()) == (0, {"1.0": "absent"})


def test_repeated_versions_add_up(quick):
    quick.index.publish_toys("bad", "bad", "good", "good")
    outcome = quick.distrepro(
        "matrix", "toy", "--versions", ">=1.2", "--versions", "1.0", "--versions", "1.3"
    )
    assert [result["version"] for result in outcome.results] == ["1.0", "1.2", "1.3"]


OWN_FILES = """
import json, os, runpy, sys
sys.path.append("far")
import beside, package.inner, on_path, added
try:
    import optional
except ImportError:
    pass
runpy.run_path("far/run.py")
json.load(open("settings.json"))
"""


def test_a_saved_result_does_not_outlive_a_change_to_what_a_script_has_read(sandbox, monkeypatch):
    def is_saved(script="reports/report.py"):
        outcome = sandbox.distrepro("matrix", "toy", "--script", script, "--symptom", "BUG", "--nproc", 1)
        assert outcome.verdicts() == {"1.0": "affected"}
        return "(saved)" in outcome.output

    sandbox.index.publish_toys("good")
    files = ["reports/beside.py", "reports/package/inner.py", "site/on_path.py", "far/added.py", "far/run.py"]
    for name in (*files, "settings.json"):
        py_compile.compile(sandbox.write(name, "1"))
    sandbox.write("reports/report.py", OWN_FILES + "os.write(2, b'BUG'); os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(sandbox.folder / "site"))
    assert [is_saved(), is_saved()] == [False, True]
    (saved,) = sandbox.cache.glob("results/*.json")
    watched = dict(json.loads(saved.read_text())["inputs"])
    assert watched.keys() >= {str(sandbox.folder / name) for name in (*files, "settings.json")}
    for name in ("reports/beside.py", "far/optional.py"):
        sandbox.write(name, "22")
        assert [is_saved(), is_saved()] == [False, True], name
    sandbox.write("reports/notes.txt", "nothing reads this")
    assert is_saved()
    monkeypatch.setenv("ANY_SETTING", "1")
    assert not is_saved()
    sandbox.write("parent.py", "import os, sys; os.system(f'{sys.executable} far/run.py'); assert 0, 'BUG'")
    assert [is_saved("parent.py"), is_saved("parent.py")] == [False, False]


def test_a_saved_result_does_not_outlive_a_module_that_a_case_imports_from_elsewhere(sandbox, monkeypatch):
    def run():
        outcome = sandbox.distrepro("matrix", "toy", "--nproc", 1)
        return outcome.verdicts()["1.0"], "(saved)" in outcome.output

    sandbox.index.publish_toys("good")
    sandbox.write("site/team.py", "SHORT = 0")
    monkeypatch.setenv("PYTHONPATH", str(sandbox.folder / "site"))
    text = sandbox.case.read_text().replace("import toy", "import team, toy")
    text = text.replace("kind=", "world_sizes=[1], kind=")
    sandbox.case.write_text(text.replace("values.tolist())", "values.tolist()) - team.SHORT"))
    assert [run(), run()] == [("not-affected", False), ("not-affected", True)]
    sandbox.write("site/team.py", "SHORT = 2 + 2")
    assert run() == ("affected", False)


def test_a_saved_result_does_not_outlive_a_change_to_the_runner(sandbox, monkeypatch):
    def is_saved():
        process = sandbox.start("matrix", "toy", "--script", script, "--symptom", "BUG", "--nproc", 1)
        output = process.communicate()[0]
        assert "not-affected" in output
        return "(saved)" in output

    def edit(name):
        path = sandbox.folder / "site/distrepro" / name
        path.write_text(path.read_text() + "EDITED = True\n")

    sandbox.index.publish_toys("good")
    script = sandbox.write("report.py", "import toy")
    shutil.copytree(Path(distrepro.__file__).parent, sandbox.folder / "site/distrepro")
    monkeypatch.setenv("PYTHONPATH", str(sandbox.folder / "site"))
    assert not is_saved()
    edit("reports/markdown.py")
    assert is_saved()
    edit("cases/verdicts.py")
    assert not is_saved()
