"""Runs tests on a rank through pytest's own protocol, and tells the supervisor how they go."""

import functools
import importlib
import io
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import pytest
from _pytest.skipping import evaluate_xfail_marks

from distrepro import frameworks
from distrepro._pytest import dependencies, messages, other_launchers
from distrepro._pytest.addresses import AddressBook, NeedsGpu
from distrepro._pytest.options import KEY
from distrepro._pytest.rank_side import log_capture
from distrepro.errors import UserError
from distrepro.ranks.supervisor.output import KeptOutput
from distrepro.ranks.supervisor.transcript import blames_a_peer
from distrepro.ranks.worker import processes, unmocked
from distrepro.ranks.worker.forking import lazy_imports, rank_variables
from distrepro.ranks.worker.messages import Debugging, Failed, Started, Task, TearingDown, TimeLimit, Withdrew
from distrepro.ranks.worker.rank import MAX_MESSAGE_TEXT, RankProcess
from distrepro.ranks.worker.unmocked import Real
from distrepro.ranks.worker.watching import collectives
from distrepro.ranks.worker.watching.import_hooks import when_imported

__builtins__ = unmocked.BUILTINS

_REPORTING_HOOKS = ("pytest_runtest_logstart", "pytest_runtest_logreport", "pytest_runtest_logfinish")
_KNOWN_THERE = ("nodeid", "location")  # the supervisor's own count, since a rank's ids may differ


def warm_up() -> None:
    """Imports that every rank would otherwise repeat."""
    for module in ("distrepro.invariants", "encodings.idna"):
        importlib.import_module(module)


class RankTestRunner:
    _process: RankProcess
    _item: pytest.Item

    def __init__(self, session: pytest.Session, addresses: AddressBook) -> None:
        self._session, self._config, self._addresses = session, session.config, addresses
        self._is_testing = self._raised_xfail = False
        manager = self._config.pluginmanager
        for name in _REPORTING_HOOKS:  # they run in the supervisor, on the merged reports
            caller = getattr(manager.hook, name)
            for implementation in caller.get_hookimpls():
                if implementation.plugin_name != "logging-plugin":
                    caller._remove_plugin(implementation.plugin)
        manager.register(self, "distrepro-rank-tests")
        # pytest asks several times a test, and every conftest has been loaded by now.
        vars(session)["gethookproxy"] = functools.cache(session.gethookproxy)

    def work(self, process: RankProcess, coverage_settings: dict[str, Any] | None) -> NoReturn:
        self._process = process
        rank_variables.stop_watching()
        log_capture.keep_handlers_attached()
        sys.stdin = _SupervisorsInput(process)
        when_imported("torch.distributed", _use_pytests_debugger)
        if self._config.stash[KEY].mark_all:
            other_launchers.watch_commands(self._warn_of_nesting)
            other_launchers.watch_spawn(self._warn_of_nesting)
        for number, task in enumerate(process.tasks()):
            if number == 0:
                self._use_own_temporary_folder(task)
                if isinstance(task, messages.RunTest) and task.next_address:
                    processes.stop_preempting()  # shared ranks then spend a third less on a short test
                if coverage_settings:
                    _start_coverage(process, coverage_settings)
            try:
                task.dispatch(self)
            except pytest.exit.Exception as request:
                summary = f"pytest.exit: {request.msg}"
                process.tell(messages.Quit(summary, request.msg, request.returncode))
                process.tell(Failed("call", summary))
            except UserError as error:
                summary, _, detail = str(error).partition("\n\n")
                process.tell(Failed("start", summary, detail))
            except BaseException as error:
                process.report_exception(error, "call")
            imported = lazy_imports.done_here()
            holds_fixtures = bool(self._session._setupstate.stack)
            process.finish(messages.TestDone("passed", holds_fixtures, imported, self._has_group()))
        Real.exit(0)

    def on_run_test(self, task: messages.RunTest) -> None:
        item = self._addresses.find(task.address, task.gpus_hidden)
        item = item or NeedsGpu.from_parent(self._session, name=task.address.name)
        following = task.next_address and self._addresses.find(task.next_address, task.gpus_hidden)
        self._process.tell(Started())
        self._session._setupstate.teardown_exact(item)  # the test that was to come next may not have
        self._is_testing, self._item = True, item
        self._share_seeds(task)
        dependencies.restore(item, task.earlier_outcomes)
        self._say_if_expected_to_fail(item)
        # unittest runs tearDown before pytest reports the failure.
        collectives.failure_so_far = lambda: next((e.value for e in vars(item).get("_excinfo") or ()), None)
        vars(item)["location"] = tuple(task.location)  # slow to work out in a new fork
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None if following is item else following)

    def on_tear_down(self, task: messages.TearDown) -> None:
        self._process.tell(Started())
        self._session._setupstate.teardown_exact(None)

    def _warn_of_nesting(self, launcher: str) -> None:
        if not self._item.get_closest_marker("ranks"):
            text = f"--ranks-all put this test on ranks, and there it started more with {launcher}"
            line = (self._item.location[1] or 0) + 1
            self._process.tell(messages.Warned(text, "builtins", "UserWarning", str(self._item.path), line))

    def _share_seeds(self, task: messages.RunTest) -> None:
        """Ranks that drew different examples would call different collectives."""
        hypothesis: Any = sys.modules.get("hypothesis.core")
        if hypothesis and getattr(hypothesis, "global_force_seed", 0) is None:
            hypothesis.global_force_seed = task.seed
        if task.randomly_seed is not None:
            self._config.option.randomly_seed = task.randomly_seed

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._say_if_expected_to_fail(item)  # a fixture may have added the marker
        yield
        frameworks.wait_for_device(self._process.config)

    def _say_if_expected_to_fail(self, item: pytest.Item) -> None:
        """Beforehand, since a rank that dies or hangs says nothing afterwards."""
        with Real.suppress(Exception, pytest.fail.Exception):  # pytest reports a faulty marker
            if not self._config.option.runxfail and (marker := evaluate_xfail_marks(item)):
                self._process.tell(messages.ExpectsToFail(str(marker.reason), marker.raises is None))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.excinfo or vars(item).get("_excinfo"):
            self._process.races.forget()
        report = yield
        self._raised_xfail = bool(call.excinfo and isinstance(call.excinfo.value, pytest.xfail.Exception))
        if call.excinfo:
            self._say_if_expected_to_fail(item)  # or the test itself
        return report

    def _use_own_temporary_folder(self, task: Task) -> None:
        factory: Any = getattr(self._config, "_tmp_path_factory", None)
        folder = Path(f"{task.folder}-rank{self._process.config.rank}-{task.restarts}")
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # on another machine it is not there yet
        factory._given_basetemp, factory._basetemp = folder, None

    def _has_group(self) -> bool:
        is_torch = self._process.config.has_torch_group
        return not is_torch or bool(sys.modules["torch.distributed"].is_initialized())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        process, is_subtest = self._process, hasattr(report, "context")
        xfailed = report.skipped and hasattr(report, "wasxfail")
        # What an xfail marker makes of the test depends on all its ranks, so the supervisor decides that.
        is_expected = xfailed and not (self._raised_xfail or is_subtest)
        xpassed = isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")
        # Plugins invent outcomes, such as "rerun".
        failed = is_expected or not (report.passed or report.skipped or (xpassed and not is_subtest))
        if failed or xfailed:
            self._session.shouldstop = "these ranks will be replaced"  # so pytest tears down every fixture
        if not is_subtest:
            process.tell(messages.Reported(_as_data(report, with_text=not failed)))
        if failed:
            self._tell_failure(report, is_subtest, is_expected)
        elif xfailed and not is_subtest:
            process.tell(Withdrew("xfailed", report.wasxfail))
        elif report.skipped and not is_subtest:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            process.tell(Withdrew("skipped", reason.removeprefix("Skipped").lstrip(": ")))

    def _tell_failure(self, report: pytest.TestReport, is_subtest: bool, is_expected: bool) -> None:
        crash: Any = getattr(report.longrepr, "reprcrash", None)
        try:
            text = report.longreprtext[-MAX_MESSAGE_TEXT:]
        except Exception as error:  # pytest lays it out with functions that the test may have mocked
            text = f"pytest could not show the traceback: {error!r}"
        summary = crash.message if crash else getattr(report.longrepr, "errorstring", text)
        if not is_expected:
            self._before_post_mortem(summary)
        summary = f"{report.head_line}: {summary}" if is_subtest else summary
        line = f"{crash.path}:{crash.lineno}" if crash else ""
        self._process.tell(
            Failed(report.when, summary[:MAX_MESSAGE_TEXT], text, line, is_expected=is_expected)
        )

    def _before_post_mortem(self, summary: str) -> None:
        manager = self._config.pluginmanager
        if manager.has_plugin("pdbinvoke"):
            if blames_a_peer(summary):
                manager.unregister(name="pdbinvoke")
            else:
                self._process.tell(Debugging(True))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._process.tell(TearingDown())

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if self._is_testing:  # the supervisor has those of the collection already
            text, kind = str(warning_message.message)[:10_000], warning_message.category
            file, line = warning_message.filename, warning_message.lineno
            self._process.tell(messages.Warned(text, kind.__module__, kind.__name__, file, line))

    def pytest_enter_pdb(self) -> None:
        self._process.tell(Debugging(True))

    def pytest_leave_pdb(self) -> None:
        self._process.tell(Debugging(False))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        self._process.tell(TimeLimit(settings.timeout))
        return True


class _SupervisorsInput(io.TextIOBase):
    """Standard input, for the debugger alone: anything else that reads it would stall every rank."""

    def __init__(self, process: RankProcess) -> None:
        self._process = process

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        frame: Any = Real.getframe()
        while frame and frame.f_globals.get("__name__") not in ("pdb", "bdb"):
            frame = frame.f_back
        if not frame:
            return ""
        self._process.tell(Debugging(True))
        self._process.tell(messages.WantsLine())
        line = self._process.channel.receive(messages.TypedLine)
        return line.text if line else ""

    def read(self, size: int | None = -1, /) -> str:
        return ""


def _use_pytests_debugger(distributed: Any) -> None:
    """For `torch.distributed.breakpoint`. Its own debugger opens /dev/stdin, which is empty on a rank."""
    debugger = SimpleNamespace(message=print, set_trace=pytest.set_trace)
    for maker in vars(distributed).keys() & {"_DistributedPdb", "_make_distributed_pdb"}:
        setattr(distributed, maker, lambda: debugger)


def _as_data(report: pytest.TestReport, with_text: bool) -> dict[str, Any]:
    """Not by pytest's hook for this, which mocks reach. A failure's text goes in a message of its own."""
    public = {
        name: value for name, value in vars(report).items() if name[0] != "_" and name not in _KNOWN_THERE
    }
    sections = [(title, _capped(text)) for title, text in report.sections]
    return {**public, "longrepr": report.longrepr if with_text else None, "sections": sections}


def _capped(text: str) -> str:
    kept = KeptOutput()
    kept.add(text.encode(errors="backslashreplace"))
    return kept.text()


def _start_coverage(process: RankProcess, settings: dict[str, Any]) -> None:
    import coverage

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        measured = coverage.Coverage(data_suffix=True, **settings)
        measured.set_option(
            "run:disable_warnings", ["module-not-measured", "module-not-imported", "no-data-collected"]
        )
        measured.start()
    process.before_done.append(measured.save)  # ranks end by a kill
