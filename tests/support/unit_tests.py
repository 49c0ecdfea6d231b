"""Marks as `unit` each test whose fixtures show that it needs no ranks, environments or browser."""

import contextlib
import subprocess

import pytest

SLOW_FIXTURES = {
    *("project", "new_project"),  # a pytest of its own
    *("runner", "runners", "runner_of", "pool", "write_case", "hunt", "real_ranks"),  # ranks
    *("sandbox", "copy_of_ours"),  # environments
    "browser",
}
_SLOW_COMMANDS = {"worker/boot.py": "ranks", " -m pytest": "pytest", "uv pip sync": "an installer"}
_ADVICE = "Give this test the fixture `real_ranks`, or the marker `releases` if it installs from the index"


@pytest.fixture(scope="session")
def real_ranks():
    """For a test that starts ranks by itself, to keep it out of the unit tests."""


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        is_slow = SLOW_FIXTURES.intersection(item.fixturenames) or item.get_closest_marker("releases")
        if not is_slow:
            item.add_marker("unit")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _held_to_its_marker(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _held_to_its_marker(item):
        return (yield)


@contextlib.contextmanager
def _held_to_its_marker(item):
    started, start = set(), subprocess.Popen.__init__

    def watched(process, args, *rest, **options):
        line = " ".join(map(str, args)) if isinstance(args, list | tuple) else str(args)
        started.update(name for words, name in _SLOW_COMMANDS.items() if words in line)
        if started:
            raise PermissionError("not in a unit test")
        start(process, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("unit"):
            patch.setattr(subprocess.Popen, "__init__", watched)
        try:
            yield
        finally:  # whatever the code under test has made of the refusal
            if started:
                pytest.fail(f"{_ADVICE}: it counts as a unit test, and starts {min(started)}", pytrace=False)
