"""A case as a pytest test."""

import shlex
import sys
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytest

from distrepro._pytest.options import KEY
from distrepro.cases.catalog import Catalog, load_catalog
from distrepro.cases.model import CaseFile
from distrepro.cases.reading import MalformedCase
from distrepro.cases.runner import CaseRunner, as_run
from distrepro.errors import UserError
from distrepro.ranks.interpreter import Interpreter
from distrepro.results import storage
from distrepro.results.model import Result
from distrepro.text import printable

_NAME = "distrepro-cases"


class _Cases:
    """What the cases of one pytest process share."""

    def __init__(self, config: pytest.Config) -> None:
        self.notes: list[str] = []
        self.runner = CaseRunner(config.stash[KEY].ranks, self.notes.append)
        config.add_cleanup(self.runner.close)
        self._bundled, self._collected = load_catalog(), Catalog()

    def add(self, path: Path) -> CaseFile:
        file = self._collected.add(path)
        twin = self._bundled.cases.get(file.id)
        # One of the same name is a checkout's copy of the installed case.
        if twin and twin.path.name != path.name:
            raise MalformedCase(path, [f"its id {file.id} is a duplicate: {twin.path} has it too"])
        return file

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(item, CaseItem) and item.result and report.when == "call":
            report.repro_result = item.result.to_json()
            report.ranks_notes = self.notes.copy()
            if report.skipped and isinstance(report.longrepr, tuple):
                report.longrepr = (str(item.path), 1, report.longrepr[2])
        return report


def _cases(config: pytest.Config) -> _Cases:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Cases(config), _NAME)
    return config.pluginmanager.get_plugin(_NAME)  # type: ignore[return-value]


class CaseCollector(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            file = _cases(self.config).add(self.path)
        except UserError as error:  # as a test of its own: a collection error would stop the other cases
            yield CaseItem.from_parent(self, name="malformed", case_file=error)
        else:
            for each in file.on_each_package():
                name = file.id if each.package == file.package else f"{file.id}[{each.package}]"
                yield CaseItem.from_parent(self, name=name, case_file=each)


class CaseItem(pytest.Item):
    def __init__(self, *, case_file: CaseFile | UserError, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case_file = case_file
        self.result: Result | None = None

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def runtest(self) -> None:
        if isinstance(self.case_file, UserError):
            _fail(str(self.case_file))
        result = _cases(self.config).runner.run(self.case_file, Interpreter(sys.executable))
        options = self.config.stash[KEY]
        command = shlex.join(["pytest", *as_run(options.ranks, result).words("pytest"), self.nodeid])
        self.result = result = replace(result, command=command)
        where = " ".join(filter(None, (result.package, result.version)))
        if result.fix == "broken":
            _fail(f"the fix is broken on {where}: {result.fix_detail}")
        if result.workaround == "broken":
            _fail(f"the workaround is broken on {where}: {result.workaround_detail}")
        if result.verdict == "affected":
            if not options.fail_on_affected:
                pytest.xfail(printable(f"{where} is affected: {result.detail}"))
            _fail(f"{where} is affected: {result.detail}\n\n{result.evidence}")
        if result.verdict == "absent" or result.obstacle.is_skip:
            pytest.skip(printable(result.detail))
        if result.verdict == "inconclusive":
            _fail(f"inconclusive on {where}: {result.detail}\n\n{result.evidence}")


def _fail(text: str) -> NoReturn:
    pytest.fail(printable(text).strip(), pytrace=False)


def save_results(session: pytest.Session, path: Path, found: Iterable[dict[str, Any]]) -> None:
    try:
        storage.save(path, sorted(map(Result.from_json, found), key=lambda result: result.case))
    except UserError as error:
        print(f"\nerror: {error}", file=sys.stderr)
        session.exitstatus = pytest.ExitCode.USAGE_ERROR
