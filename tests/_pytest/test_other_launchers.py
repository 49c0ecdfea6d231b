"""--ranks-all does not start ranks inside ranks without a word."""

import sys
from pathlib import Path

import pytest

from distrepro._pytest.other_launchers import launcher_in


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        (["torchrun", "--nproc-per-node=2", "train.py"], "torchrun"),
        ([Path("/env/bin/accelerate"), "launch", "train.py"], "accelerate launch"),
        ([sys.executable, "-m", "torch.distributed.run", b"train.py"], "torch.distributed.run"),
        ("cd there && SEED=1 deepspeed train.py", "deepspeed"),
        (["pip", "install", "deepspeed"], None),
        (["accelerate", "env"], None),
        (["torchrunner"], None),
    ],
)
def test_commands(command, launcher):
    assert launcher_in(command) == launcher


def test_marking_everything(project):
    project.write(
        "test_it.py",
        """
        import os, subprocess
        import torch.multiprocessing as mp

        class MultiProcessTestCase:
            "Known by its name, as a suite's own copy would be."

        class TestOwnRanks(MultiProcessTestCase):
            def test(self):
                assert "RANK" not in os.environ

        def test_spawn():
            mp.start_processes(print, start_method="fork")

        def test_command():
            subprocess.run("true || torchrun train.py", shell=True, check=True)

        def test_plain(world_size):
            subprocess.run(["true"], check=True)
        """,
    )
    run = project.run("--ranks-all")
    assert list(run.outcomes().values()) == ["passed"] * 4
    assert "--ranks-all leaves this test alone, since MultiProcessTestCase starts its ranks" in run.output
    for launcher in ("torch.multiprocessing.spawn", "torchrun"):
        assert (
            f"[ranks 0, 1] --ranks-all put this test on ranks, and there it started more with {launcher}"
            in run.output
        )
    assert "4 passed, 3 warnings" in run.output
