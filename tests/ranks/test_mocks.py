"""Whichever function a test mocks, a failing test fails and a sound one passes."""

import inspect
import os
import pkgutil
import random

import pytest

OWNERS = """
    array builtins collections contextlib ctypes dataclasses faulthandler functools importlib importlib.util
    io json json.decoder json.encoder json.JSONDecoder json.JSONEncoder linecache os os.path pathlib.Path re
    select shutil signal socket socket.socket sys threading time traceback warnings
"""
OFTEN_MOCKED = """
    builtins.open builtins.print contextlib.suppress json.JSONEncoder.encode json.dumps json.loads os._exit
    os.getpid os.path.basename os.path.dirname socket.send_fds socket.socket socket.socket.sendall
    sys.exception time.monotonic
"""
SAMPLE = None if os.environ.get("DISTREPRO_TEST_SWEEPS") else 60


def functions_of(owners):
    found = []
    for name in owners.split():
        for attribute, value in inspect.getmembers(pkgutil.resolve_name(name), callable):
            is_exception = inspect.isclass(value) and issubclass(value, BaseException)
            if not (attribute.startswith("__") or is_exception):
                found.append(f"{name}.{attribute}")
    return found


def run_with_mocks(project, targets, always):
    chosen = sorted({*random.Random(0).sample(targets, SAMPLE or len(targets)), *always.split()})
    project.write("mocked.txt", "\n".join(chosen))
    project.copy_sample("mocks")
    tests = project.run("--tb=no").tests
    return {target: (tests[f"test_sound[{target}]"], tests[f"test_failing[{target}]"]) for target in chosen}


def test_the_standard_library(project):
    runs = run_with_mocks(project, functions_of(OWNERS), f"{OFTEN_MOCKED} os.PathLike builtins.len")
    assert {target for target, (_, failing) in runs.items() if failing.outcome != "failed"} == set()
    for target in (target for target, (sound, _) in runs.items() if sound.outcome != "passed"):
        # pytest itself cannot end a test without a few, such as `isinstance`.
        body = f"monkeypatch.setattr({target!r}, mock.MagicMock())"
        project.write("test_unmarked.py", f"from unittest import mock\ndef test(monkeypatch): {body}")
        assert "1 passed in" not in project.run("test_unmarked.py").output, target
    for target in OFTEN_MOCKED.split():
        assert runs[target][1].text.startswith("rank 0 failed: ValueError: as it should"), target


def test_the_collective_check(project):
    project.write("with_torch", "")
    targets = functions_of("torch.distributed torch.distributed.distributed_c10d")
    names = ("get_rank", "get_world_size", "get_backend", "get_process_group_ranks", "ProcessGroup")
    always = OFTEN_MOCKED + " ".join(f"torch.distributed.{name}" for name in names)
    for target, (sound, failing) in run_with_mocks(project, targets, always).items():
        assert (target, sound.text, failing.text[:9]) == (target, "", "mismatch:")


@pytest.mark.parametrize("lost", ["Reported", "Failed"])
def test_a_lost_message_makes_no_pass(project, lost):
    project.write(
        "test_it.py",
        f"""
        import pytest
        from distrepro.ranks.worker.channel import Channel

        @pytest.mark.ranks(1, framework=None)
        def test_it():
            send = Channel.send
            Channel.send = lambda self, message: type(message).__name__ == {lost!r} or send(self, message)
            assert {lost == "Reported"}
        """,
    )
    text = project.run().tests["test_it"].text
    assert text.startswith("rank 0 failed: it")
    assert ("no report of the test's call" if lost == "Reported" else "did not arrive") in text
