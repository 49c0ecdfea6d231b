import sys

import pytest

from distrepro import frameworks
from distrepro.cases.runner import CaseRunner
from distrepro.cases.tasks import RunScript
from distrepro.installation.inspection import Examine
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.options import RankOptions
from distrepro.ranks.supervisor.supervision import Rules

MODULES = ["toy", "toy.slow", "toy_beneath"]


@pytest.mark.usefixtures("real_ranks")
@pytest.mark.parametrize(
    ("imported", "expected"),
    [("everything", MODULES), ("the package", ["toy", "toy_beneath"]), ("nothing", [])],
)
def test_what_the_ranks_have_imported_when_a_task_starts(tmp_path, monkeypatch, imported, expected):
    monkeypatch.setattr(frameworks, "PACKAGES", [frameworks.Package("toy", preload=MODULES[1:])])
    (tmp_path / "toy").mkdir()
    for name in ("toy/__init__.py", "toy/slow.py", "toy_beneath.py"):
        (tmp_path / name).touch()
    script = tmp_path / "script.py"
    script.write_text(f"import sys\nassert [name for name in {MODULES} if name in sys.modules] == {expected}")
    options, interpreter = RankOptions(), Interpreter(sys.executable, (str(tmp_path),))
    with CaseRunner(options, print) as runner:
        installation = runner.examine(interpreter, Examine("toy", ()), None, "gloo")
        config = options.world_config(None, "gloo", check_collectives=False)
        run = installation.run(RunScript(str(script)), config, Rules(60), imported)
    assert run.passed, run.evidence
