import contextlib
import sys
from types import SimpleNamespace

import pytest
from tools.releases import interpreter_for

from distrepro.hunting.catalog import load_hunts
from distrepro.hunting.runner import ExampleRunner
from distrepro.ranks.interpreter import Interpreter


@pytest.fixture(scope="module")
def runner_of():
    """Starts a hunt's zygotes for the module, on a release or else on this Python."""
    with contextlib.ExitStack() as stack:

        def start(name, version=None):
            hunt = load_hunts()[name]
            python = (
                interpreter_for(hunt.package, version, hunt.requires)
                if version
                else Interpreter(sys.executable)
            )
            runner = stack.enter_context(ExampleRunner(hunt, print))
            runner.load(python)
            return runner

        yield start


@pytest.fixture
def planted(tmp_path):
    """A fault goes in as a case's own fix does: `source` defines `fix()`."""

    def as_fixes(source):
        path = tmp_path / "planted.py"
        path.write_text(source)
        return [SimpleNamespace(id="planted", fix="own", path=path)]

    return as_fixes
