import contextlib
import sys
from types import SimpleNamespace

import pytest

from distrepro.environments.builder import interpreter_for
from distrepro.hunting.runner import ExampleRunner
from distrepro.ranks.interpreter import Interpreter
from distrepro_hunts import HUNTS


@pytest.fixture(scope="module")
def runner_of():
    """Starts a hunt's zygotes for the module, on a release or else on this Python."""
    with contextlib.ExitStack() as stack:

        def start(name, version=None):
            (hunt,) = [each for each in HUNTS if each.name == name]
            python = (
                interpreter_for(hunt.package, version, hunt.requires)
                if version
                else Interpreter(sys.executable)
            )
            return stack.enter_context(ExampleRunner(hunt, python, None, print))

        yield start


@pytest.fixture
def planted(tmp_path):
    """A fault goes in as a case's own fix does: `source` defines `fix()`."""

    def as_fixes(source):
        path = tmp_path / "planted.py"
        path.write_text(source)
        return [SimpleNamespace(id="planted", fix="own", path=path)]

    return as_fixes
