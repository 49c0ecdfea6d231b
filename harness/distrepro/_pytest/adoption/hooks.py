"""The plugin behind `--ranks-adopt`: it installs the adapters, and reports what came of them."""

import functools
import sys
import traceback
from collections.abc import Generator
from typing import Any

import pytest

from distrepro._pytest import other_launchers
from distrepro._pytest.adoption.adapters import deepspeed, torch_continuous, torch_spawn, torch_test_case
from distrepro._pytest.adoption.adopter import Adopter, RunningTest
from distrepro._pytest.adoption.launch import EXPLANATION
from distrepro._pytest.terminal import warn
from distrepro.grouping import grouped
from distrepro.ranks.supervisor.stacks import Frame, format_frames
from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.text import count

_ADAPTERS = (
    ("torch.testing._internal.common_distributed", torch_test_case.install),
    ("torch.testing._internal.common_distributed", torch_continuous.install),
    ("torch.multiprocessing.spawn", torch_spawn.install),
)


class Adoption:
    def __init__(self, config: pytest.Config) -> None:
        self._adopter = Adopter(config)
        config.add_cleanup(self._adopter.close)
        self._adopted: set[str] = set()
        self._own_way: dict[str, str] = {}
        self._to_end: list[Any] = []
        self._first_launch = 0
        for harness, install in _ADAPTERS:
            when_imported(harness, functools.partial(install, self._adopter))
        leave_alone = self._adopter.leave_alone
        config.add_cleanup(other_launchers.watch_commands(lambda command: leave_alone(f"it runs {command}")))

    def pytest_collection_finish(self) -> None:
        for module in list(sys.modules.values()):  # suites have their own copy of DeepSpeed's harness
            deepspeed.install(self._adopter, module)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._adopter.test = RunningTest(item, self._first_launch)
        try:
            return (yield)
        finally:
            self._adopter.test = None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        """Later tests may load what this fixture's ranks have saved, so their ranks must differ too."""
        test = self._adopter.test
        earlier = len(test.launches) if test else 0
        value = yield
        if test and fixturedef.scope != "function" and len(test.launches) > earlier:
            self._first_launch = test.next_launch
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        test = self._adopter.test
        assert test
        if other_launchers.harness_of(item) == "MultiThreadedTestCase":
            self._adopter.leave_alone("its ranks are threads")
        of_fixtures = len(test.launches)
        try:
            yield
        finally:
            self._to_end = [launch for launch in test.launches[of_fixtures:] if not launch.spec.outlives_test]
        for launch in self._to_end:  # the test may never have joined them
            launch.check(tolerates_faults=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        test, log = self._adopter.test, self._adopter.log
        if not test:
            return report
        if report.failed and call.excinfo and EXPLANATION in vars(call.excinfo.value):
            report.longrepr = vars(call.excinfo.value)[EXPLANATION] + _where_it_waited(item, call.excinfo)
            log.mismatches.clear()
        for launch in self._to_end if call.when == "call" and not report.passed else ():
            launch.supervision.close()
        if call.when == "teardown":
            for mismatch in log.mismatches:
                warn(item, mismatch.text)
            log.mismatches.clear()
            self._to_end = []
            # On the report, since that is all that comes from an xdist worker.
            vars(report).update(
                ranks_adopted=test.is_adopted, ranks_own_way=test.own_way, ranks_notes=[*set(log.notes)]
            )
            log.notes.clear()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if reason := getattr(report, "ranks_own_way", None):
            self._own_way[report.nodeid] = reason
        elif getattr(report, "ranks_adopted", False):
            self._adopted.add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if terminalreporter.config.option.collectonly:
            return
        terminalreporter.line(f"distrepro: adopted {count(len(self._adopted), 'test')}")
        for reason, tests in grouped(self._own_way, self._own_way.get).items():
            terminalreporter.line(
                f"distrepro: did not adopt {count(len(tests), 'test')}, such as {tests[0]}: {reason}"
            )


def _where_it_waited(item: pytest.Item, excinfo: pytest.ExceptionInfo[BaseException]) -> str:
    """A test may start ranks more than once."""
    own = [frame for frame in traceback.extract_tb(excinfo.tb) if frame.filename == str(item.path)]
    lines = format_frames(tuple(Frame(frame.filename, frame.lineno or 0, frame.name) for frame in own))
    return "\n".join(["\n\nThe test was waiting for these ranks at:", *lines]) if lines else ""
