"""`distrepro hunt` around the search: bad input, what cannot run, and what it writes."""

import json
import venv

import pytest
from click.testing import CliRunner

from distrepro.cli import main
from distrepro.hunting.catalog import HuntFile, load_hunts
from distrepro.results import storage
from distrepro.results.merging import merge_files

MISSING = HuntFile("missing", "pocket_hunt", "no-such-package", framework=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["deepsped"], "Did you mean deepspeed?"),
        (["--versions", "1.0"], "name the hunt"),
        (["fsdp", "--python", "python", "--versions", "1.0"], "either --python or --versions"),
        (["--seconds", "1", "--examples", "1"], "either --seconds or --examples"),
        (["--seconds", "nan"], "--seconds"),
        (["--with", "torch"], "--with needs --versions"),
        (["--example", "{}"], "name it"),
        (["fsdp", "--example", "{"], "is not JSON"),
        (["fsdp", "--example", "[]"], "takes a JSON object"),
        (["fsdp", "--example", " " * 10_001], "longer than the limit"),
        (["--python", "/no/such/python"], "there is no Python"),
    ],
)
def test_bad_input(arguments, message):
    done = CliRunner().invoke(main, ["hunt", *arguments], catch_exceptions=False)
    assert (done.exit_code, message in done.stderr) == (2, True)


@pytest.mark.usefixtures("real_ranks")
def test_an_empty_environment_decides_nothing(tmp_path):
    venv.create(tmp_path, symlinks=True)
    done = CliRunner().invoke(main, ["hunt", "--python", str(tmp_path)], catch_exceptions=False)
    assert done.exit_code == 2
    for hunt in load_hunts().values():
        assert f"the {hunt.name} hunt did not run: it needs" in done.stdout


def test_a_hunt_that_is_not_installed_is_excused_only_if_not_named(hunt, hunts):
    hunts.append(MISSING)
    assert hunt("--examples", 3, "--seed", 1).status == 0
    assert hunt("pocket", "missing", "--examples", 3, "--seed", 1).status == 2


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("raise ImportError('half a refactoring')", "did not run: an import failed"),
        ("import os\nos._exit(3)", "did not run"),
        ("def mean(*arguments, **keywords):\n    raise NotImplementedError", "refused by the framework"),
        ("", "the first that did not fit: AttributeError"),
    ],
)
def test_where_nothing_passes_nothing_is_clear(hunt, tmp_path, monkeypatch, source, said):
    (tmp_path / "pocket.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = hunt("--examples", 3, "--seed", 1)
    assert (done.status, done.candidates, said in done.stdout) == (2, [], True)


def test_a_failure_that_does_not_come_again_is_shown_and_leaves_the_hunt_undecided(
    hunt, tmp_path, monkeypatch
):
    once = f"""
import os
def mean(shares, rank, **settings):
    if rank == 0 and not os.path.exists({str(tmp_path / "failed")!r}):
        os.mkdir({str(tmp_path / "failed")!r})
        return -1
    return sum(map(sum, shares)) / sum(map(len, shares))
"""
    (tmp_path / "pocket.py").write_text(once)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = hunt("--examples", 5, "--seed", 1, "--jobs", 1)
    assert (done.candidates, "1 failed and were not seen to fail again" in done.stdout) == ([], True)
    assert done.status == 2


def test_a_candidate_written_out_is_a_case_that_runs(hunt, tmp_path):
    folder = tmp_path / "cases"
    arguments = ["--examples", 60, "--seed", 1, "--write-cases", folder]
    hunt(*arguments, faults="silent")
    (path,) = folder.iterdir()
    path.write_text(edited := path.read_text() + "# edited\n")
    hunt(*arguments, faults="silent")
    assert path.read_text() == edited
    case_id = path.stem.replace("_", "-")
    CliRunner().invoke(
        main, ["check", "--cases", str(folder), "--case", case_id, "--json", str(tmp_path / "r")]
    )
    assert [result.verdict for result in storage.load(tmp_path / "r")] == ["affected"]


def test_the_candidates_of_merged_files_add_up(tmp_path):
    for name, candidates in {"a": [{"hunt": "x"}], "b": [{"hunt": "x"}, {"hunt": "y"}]}.items():
        (tmp_path / name).write_text(json.dumps({"format": 1, "results": [], "candidates": candidates}))
    _, fields = merge_files([tmp_path / "a", tmp_path / "b"], pytest.fail)
    assert fields == {"candidates": [{"hunt": "x"}, {"hunt": "y"}]}
