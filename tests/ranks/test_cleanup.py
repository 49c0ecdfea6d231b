"""No process outlives its test, or pytest."""

import os
import signal

import psutil
import pytest

pytestmark = pytest.mark.slow

STUBBORN = """
    import ctypes, os, pathlib, signal, subprocess, sys, time
    import pytest

    @pytest.mark.ranks(framework=FRAMEWORK, shared=SHARED)
    def test_stuck(rank):
        for name in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(name, signal.SIG_IGN)
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        subprocess.run("sleep 1000 &", shell=True, start_new_session=True)
        if FRAMEWORK == "torch":
            import torch
            loader = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
            next(loader)
        pathlib.Path(f"ready{rank}").touch()
        while True:
            ctypes.PyDLL(None).pause()

    @pytest.mark.ranks(framework=FRAMEWORK)
    def test_whose_ranks_are_forked_ahead():
        pass
"""


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("ending", "framework", "shared", "arguments"),
    [
        (signal.SIGINT, None, False, ()),
        (signal.SIGTERM, None, False, ()),
        (signal.SIGKILL, "torch", False, ()),
        (signal.SIGINT, None, True, ()),
        (signal.SIGKILL, None, True, ("--ranks-start=spawn",)),
        (signal.SIGTERM, "jax", False, ()),
        (signal.SIGINT, None, False, ("-n", "1")),
        (signal.SIGTERM, None, False, ("-n", "1")),
        (signal.SIGKILL, None, False, ("-n", "1")),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_nothing_is_left_when_pytest_is_ended(project, ending, framework, shared, arguments, wait_for):
    project.write("test_it.py", f"\n    FRAMEWORK, SHARED = {framework!r}, {shared}{STUBBORN}")
    process = project.start(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    family = []
    try:
        wait_for(lambda: len(list(project.folder.glob("ready*"))) == 2 or process.poll() is not None, 200)
        assert process.poll() is None
        family = psutil.Process(process.pid).children(recursive=True)
        assert [each.name() for each in family].count("sleep") == 4
        os.kill(process.pid, ending)
        wait_for(lambda: all(map(is_gone, family)), 30)
    finally:
        for each in family:
            if not is_gone(each):
                each.kill()
        process.kill()
        print(process.communicate()[0])


def test_what_a_test_leaves_running_is_ended(project):
    project.write(
        "test_it.py",
        """
        import pathlib, subprocess, time
        import psutil, pytest

        @pytest.mark.ranks(1, framework=None)
        def test_leaves():
            daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)
            pathlib.Path("pid").write_text(str(daemon.pid))

        def test_later():
            deadline = time.monotonic() + 30
            while psutil.pid_exists(int(pathlib.Path("pid").read_text())):
                assert time.monotonic() < deadline
                time.sleep(0.05)
        """,
    )
    assert project.run().outcomes() == {"test_leaves": "passed", "test_later": "passed"}


def test_no_descriptor_leaks(project):
    project.write(
        "test_it.py",
        """
        import psutil, pytest

        counts = []

        def count():
            family = [psutil.Process(), *psutil.Process().children()]
            counts.append([process.num_fds() for process in family])

        @pytest.mark.ranks(framework=None)
        def test_first(): pass

        def test_before(): count()

        @pytest.mark.ranks(framework=None)
        @pytest.mark.parametrize("number", range(20))
        def test_many(number):
            assert number % 5

        def test_after():
            count()
            # The zygote closes a rank's two descriptors just after it has reported its end.
            assert counts[1][0] == counts[0][0] and counts[1][1] <= counts[0][1] + 2
        """,
    )
    assert project.run().tests["test_after"].outcome == "passed"
