import os
from pathlib import Path

import pytest
from tools.releases import interpreter_for

pytestmark = pytest.mark.releases


def variables_for(*releases):
    """They put these releases, and what they need, on the path of the project's pytest."""
    paths = [path for release in releases for path in release.paths]
    paths += [path for each in releases for path in Path(each.python).parents[1].glob("lib/*/site-packages")]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu"}


def test_in_marked_tests(project):
    project.copy_sample("accelerate_ranks")
    releases = (
        interpreter_for("transformers", "5.27.1", ["accelerate"]),
        interpreter_for("deepspeed", "0.20.3"),
    )
    assert list(project.run(env=variables_for(*releases)).outcomes().values()) == ["passed"] * 6


def test_an_accelerator_that_an_import_makes(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch
        from accelerate import Accelerator

        ACCELERATOR = Accelerator()

        @pytest.mark.ranks
        def test_it(rank): assert ACCELERATOR.gather(torch.tensor([rank])).tolist() == [0, 1]
        """,
    )
    variables = variables_for(interpreter_for("accelerate", "1.16.0", ["torchdata"]))
    assert project.run(env=variables).outcomes() == {"test_it": "passed"}
