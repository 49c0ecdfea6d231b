"""What is built again in a later run, and what is not."""

import sys

import pytest
from tools.releases import interpreter_for

from distrepro.environments.builder import Environments, Recipe
from distrepro.environments.pythons import python_for
from distrepro.environments.targets import Target
from distrepro.errors import UserError

from ..support.sandbox import BACKEND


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
