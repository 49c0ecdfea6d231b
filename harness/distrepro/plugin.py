"""The pytest plugin: options, the marker and fixtures. The rest loads only when a test needs it."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from distrepro._pytest import marker, options
from distrepro._pytest.supervisor_side.hooks import SupervisorHooks
from distrepro.cases.recognise import is_case_file
from distrepro.errors import UserError
from distrepro.ranks.worker.forking import rank_variables

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)
    rank_variables.watch()  # from before the first conftest: a test's skip marker may depend on them


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.DESCRIPTION)
    try:
        config.stash[options.KEY] = options.read(config)
    except UserError as error:
        raise pytest.UsageError(str(error)) from error
    if not _rank_side(config):
        config.pluginmanager.register(SupervisorHooks(config), "distrepro-ranks")
        config.pluginmanager.register(_CaseResults(config), "distrepro-results")
        if config.stash[options.KEY].adopt:
            from distrepro._pytest.adoption.hooks import Adoption

            config.pluginmanager.register(Adoption(config), "distrepro-adoption")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker.parametrize_sizes(metafunc)


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Generator[None, Any, Any]:
    collectors = yield
    if not is_case_file(file_path):
        return collectors
    if _rank_side(parent.config):
        return [_NothingToCollect.from_parent(parent, path=file_path)]
    from distrepro._pytest.cases import CaseCollector

    # In place of pytest's own, which would import the file, and so its framework.
    return [CaseCollector.from_parent(parent, path=file_path)]


class _NothingToCollect(pytest.File):
    def collect(self) -> list[pytest.Item]:
        return []


class _CaseResults:
    """Gathers the cases' results from the reports, which is how they come from xdist's workers."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._found: dict[str, dict[str, Any]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "repro_result", None):
            self._found[report.nodeid] = result

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        path = self._config.stash[options.KEY].repro_json
        if path and not hasattr(self._config, "workerinput") and not self._config.option.collectonly:
            from distrepro._pytest.cases import save_results

            save_results(session, path, self._found.values())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._found:
            from distrepro.reports.terminal import output_width, results_table
            from distrepro.results.model import Result

            results = [Result.from_json(self._found[nodeid]) for nodeid in sorted(self._found)]
            terminalreporter.section("distrepro verdicts")
            terminalreporter.line(results_table(results, output_width(), terminalreporter.hasmarkup))


def _rank_side(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("distrepro-rank-side")


def _rank_config(config: pytest.Config, fixture: str) -> Any:
    if not _rank_side(config):
        hint = " (started by torchrun, an unmarked test runs on rank 0 alone)" if "RANK" in os.environ else ""
        pytest.fail(f"the fixture {fixture} needs ranks: add @pytest.mark.ranks{hint}", pytrace=False)
    return _rank_side(config).process.config


@pytest.fixture(scope="session")
def rank(pytestconfig: pytest.Config) -> int:
    """This process's rank."""
    return int(_rank_config(pytestconfig, "rank").rank)


@pytest.fixture(scope="session")
def world_size(pytestconfig: pytest.Config) -> int:
    """The number of ranks."""
    return int(_rank_config(pytestconfig, "world_size").world_size)


@pytest.fixture(scope="session")
def rank_device(pytestconfig: pytest.Config) -> Any:
    """This rank's `torch.device`; for JAX, its first local device."""
    from distrepro import frameworks

    return frameworks.device(_rank_config(pytestconfig, "rank_device"))


@pytest.fixture
def shared_tmp_path(pytestconfig: pytest.Config) -> Path:
    """A new folder for this test, the same on every rank."""
    from distrepro.ranks.worker import current_task

    _rank_config(pytestconfig, "shared_tmp_path")
    assert current_task.running
    return current_task.running.shared_folder()


@pytest.fixture
def nan_memory() -> Iterator[None]:
    """Fill the memory of `torch.empty` and similar functions with NaN."""
    from distrepro.invariants import nan_filled_memory

    with nan_filled_memory():
        yield


@pytest.fixture(name=marker.SIZE_PARAMETER)
def _size_parameter() -> None:
    """Carries one of the sizes of `ranks([2, 4])`."""
