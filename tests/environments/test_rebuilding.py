"""What is built again in a later run, and what is not."""

import sys

import pytest

from distrepro.environments import failures, pruning
from distrepro.environments.builder import Environments, Recipe, Target, interpreter_for
from distrepro.environments.cache import Cache
from distrepro.environments.pythons import python_for
from distrepro.errors import UserError

from ..support.sandbox import BACKEND


@pytest.fixture
def failing(sandbox, publish_source):
    """Publishes an sdist that fails to build, and gives a function that counts the tries."""

    def failing(name, message):
        log = sandbox.write("tries", "")
        publish_source(name, "1.0", f"open({str(log)!r}, 'a').write('x')\nraise SystemExit({message!r})")
        return lambda: len(log.read_text())

    return failing


@pytest.mark.parametrize("broken", ["toy", "helper"])
def test_a_build_that_failed_is_not_repeated(quick, serve, failing, monkeypatch, broken):
    monkeypatch.setenv("PIP_INDEX_URL", f"{serve().url}/index")
    if broken == "helper":
        quick.index.publish("toy", "1.0", requires=["helper"], date="2025-06-01")
    tries = failing(broken, "no compiler")
    (first,), once = quick.distrepro("matrix", "toy").results, tries()
    again = quick.distrepro("matrix", "toy")
    assert (tries(), again.results[0]["detail"]) == (once, first["detail"])
    assert "no compiler" in first["detail"]
    assert "failed earlier" in again.output


@pytest.mark.parametrize("change", ["asked", "pruned", "a variable", "a day", "it may pass"])
def test_a_failure_is_not_for_ever(failing, monkeypatch, change):
    tries = failing("toy", "Connection reset by peer" if change == "it may pass" else "no compiler")
    with pytest.raises(UserError):
        interpreter_for("toy", "1.0")
    once = tries()
    if change == "pruned":
        monkeypatch.setattr("fcntl.flock", lambda *_: None)  # this process outlives its run
        pruning.prune(Cache(), 30)
    elif change == "a variable":
        monkeypatch.setenv("CC", "another")
    elif change == "a day":
        monkeypatch.setattr(failures, "REMEMBERED_SECONDS", 0)
    with pytest.raises(UserError):
        Environments(retry=change == "asked").build(Target("toy", "1.0"), Recipe())
    assert tries() == 2 * once


def test_a_download_that_failed_is_tried_in_the_next_run(quick, serve, monkeypatch):
    quick.index.publish_toys("bad")
    server = serve(lambda request: request.path.endswith(".whl") and request.answer(503))
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/index")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    assert quick.distrepro("matrix", "toy").verdicts() == {"1.0": "inconclusive"}
    server.intercept = lambda request: False
    assert quick.distrepro("matrix", "toy").verdicts() == {"1.0": "affected"}


def test_a_python_that_did_not_suit_is_not_tried_again(sandbox, publish_source, evaluate):
    needed = f">=3.{sys.version_info.minor + 1}"
    try:
        python_for(needed)
    except UserError:
        pytest.skip("needs a later Python")
    publish_source("toy", "9.0.dev0", BACKEND.replace("Name: toy", f"Requires-Python: {needed}\\nName: toy"))
    notes = []
    for recipe in (Recipe(), Recipe(required=("numpy",))):
        notes.clear()
        built = Environments(note=notes.append).build(Target("toy", "9.0.dev0"), recipe)
        assert int(evaluate(built.interpreter, "sys.version_info.minor")) > sys.version_info.minor
    assert notes == []


def test_a_venv_that_lost_its_python_is_built_again(sandbox, evaluate):
    sandbox.index.publish_toys("good")
    interpreter_for("toy", "1.0")
    next(sandbox.cache.glob("dependencies/*/bin/python")).unlink()
    assert evaluate(interpreter_for("toy", "1.0"), "toy.total([1, 2, 4])") == "7"
