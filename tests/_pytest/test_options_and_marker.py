"""Options and markers: what they do, and one clear message for each mistake."""

import pytest


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--nproc=0", "--nproc must be a whole number from 1 to 64, not 0"),
        ("--nproc=-2", "--nproc must be a whole number from 1 to 64, not -2"),
        ("--nproc=100000", "from 1 to 64, not 100000"),
        ("--nproc=two", "from 1 to 64, not 'two'"),
        ("-onproc=0", "from 1 to 64, not 0"),
        ("--ranks-timeout=nan", "--ranks-timeout must be a positive number of seconds"),
        ("--ranks-backend=mpi", "--ranks-backend must be one of auto, gloo, nccl"),
        ("--ranks-framework=tf", "--ranks-framework must be one of torch, deepspeed, jax, none"),
        ("--repro-json=.", "is a folder"),
    ],
)
def test_a_bad_option(project, argument, message):
    run = project.run(argument)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert message in run.output
    assert "Traceback" not in run.output


def test_a_bad_marker_fails_its_own_test(project):
    messages = {
        "timeuot=1": "has no keyword 'timeuot'. Did you mean timeout?",
        "0": "from 1 to 64, not 0",
        "[2, 1000]": "from 1 to 64, not 1000",
        "[]": "takes one size, or one list",
        "2, 4": "takes one size, or one list",
        "True": "not True",
        "timeout=-1": "a positive number of seconds",
        "framework='tf'": 'must be "torch", "deepspeed", "jax" or None',
        "devices=2": 'needs framework="jax"',
        "check_races=True, framework='jax'": "watches torch",
        "shared='no'": "must be True or False",
    }
    tests = [f"@pytest.mark.ranks({text})\ndef test_{number}(): pass" for number, text in enumerate(messages)]
    project.write("test_it.py", "\n".join(["import pytest", *tests, "def test_unmarked(rank): pass"]))
    run = project.run()
    for number, message in enumerate(messages.values()):
        assert run.tests[f"test_{number}"].outcome == "error"
        assert message in run.tests[f"test_{number}"].text
    assert "add @pytest.mark.ranks" in run.tests["test_unmarked"].text


def test_a_missing_framework(project):
    project.write(
        "test_it.py",
        """
        import sys, pytest

        sys.modules["jax"] = None
        pytestmark = pytest.mark.ranks(framework="jax")

        def test_it(): pass

        @pytest.mark.skipif(True, reason="no jax")
        def test_guarded(): pass
        """,
    )
    run = project.run()
    assert run.outcomes() == {"test_it": "error", "test_guarded": "skipped"}
    assert run.tests["test_it"].text.endswith("not installed: pip install jax")


def test_ini_settings_and_marking_everything(project):
    project.write("pytest.ini", "[pytest]\nnproc = 3\nranks_all = true\nranks_timeout = 1\n")
    project.write(
        "test_it.py",
        """
        import time

        def test_it(rank):
            time.sleep(1000)
        """,
    )
    assert project.run().tests["test_it"].text.startswith("hang: ranks 0-2 did not finish within 1 s")


def test_marking_everything_in_a_suite_that_starts_its_own_group(project):
    project.write(
        "test_it.py",
        """
        import os, pytest, torch.distributed as dist

        @pytest.fixture(scope="session", autouse=True)
        def group():
            dist.init_process_group("gloo")

        def test_it():
            assert (dist.get_rank(), dist.get_world_size()) == (int(os.environ["RANK"]), 2)
        """,
    )
    assert project.run("--ranks-all", "--ranks-framework=none").outcomes() == {"test_it": "passed"}
