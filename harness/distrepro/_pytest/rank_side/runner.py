"""Runs tests on a rank through pytest's own protocol, and tells the supervisor how they go."""

from __future__ import annotations

import importlib
import io
import os
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest

from distrepro import frameworks
from distrepro._pytest.addresses import AddressBook
from distrepro.errors import UserError
from distrepro.ranks.supervisor.output import KeptOutput
from distrepro.ranks.supervisor.transcript import blames_a_peer
from distrepro.ranks.worker import collectives
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.rank import MAX_MESSAGE_TEXT, Seat

# Slow imports that torch does on first use. Once a rank has needed one, the zygote does it for the rest.
_LAZY_IMPORTS = (
    "torch._dynamo",
    "torch._inductor.config",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.testing._comparison",
)
_REPORTING_HOOKS = ("pytest_runtest_logstart", "pytest_runtest_logreport", "pytest_runtest_logfinish")


def warm_up() -> None:
    """Imports that every rank would otherwise repeat."""
    for module in ("distrepro.invariants", "distrepro.frameworks.torch", "encodings.idna"):
        importlib.import_module(module)


class RankTestRunner:
    _seat: Seat

    def __init__(self, session: pytest.Session, addresses: AddressBook) -> None:
        self._session, self._config, self._addresses = session, session.config, addresses
        self._is_testing = False
        manager = self._config.pluginmanager
        for name in _REPORTING_HOOKS:  # they run in the supervisor, on the merged reports
            caller = getattr(manager.hook, name)
            for implementation in caller.get_hookimpls():
                if implementation.plugin_name != "logging-plugin":
                    caller._remove_plugin(implementation.plugin)
        manager.register(self, "distrepro-rank-tests")

    def work(self, seat: Seat, coverage_settings: dict[str, Any] | None) -> NoReturn:
        self._seat = seat
        sys.stdin = _SupervisorsInput(seat)
        for number, job in enumerate(seat.jobs()):
            if number == 0:
                self._use_own_temporary_folder(job)
                if coverage_settings:
                    _start_coverage(seat, coverage_settings)
            try:
                self._run(job)
            except pytest.exit.Exception as request:
                summary = f"pytest.exit: {request.msg}"
                seat.tell("quit", summary=summary, reason=request.msg, returncode=request.returncode)
                seat.tell("failed", phase="call", summary=summary, detail="", place="")
            except UserError as error:
                summary, _, detail = str(error).partition("\n\n")
                seat.tell("failed", phase="start", summary=summary, detail=detail, place="")
            except BaseException as error:
                seat.report_exception(error, "call")
            imported = [module for module in _LAZY_IMPORTS if module in sys.modules]
            holds = bool(self._session._setupstate.stack)
            seat.finish("passed", imported=imported, has_group=self._has_group(), holds_fixtures=holds)
        os._exit(0)

    def _run(self, job: Message) -> None:
        item = job["address"] and self._addresses.find(job["address"])
        following = self._addresses.find(job["next"]) if job.get("next") else None
        self._seat.tell("started")
        self._session._setupstate.teardown_exact(item)  # the test that was to come next may not have
        if item:
            self._is_testing = True
            self._share_seeds(job)
            # unittest runs tearDown before pytest reports the failure.
            collectives.failure_so_far = lambda: next(
                (e.value for e in getattr(item, "_excinfo", None) or ()), None
            )
            vars(item)["location"] = tuple(job["location"])  # slow to work out in a new fork
            item.config.hook.pytest_runtest_protocol(
                item=item, nextitem=None if following is item else following
            )

    def _share_seeds(self, job: Message) -> None:
        """Ranks that drew different examples would call different collectives."""
        hypothesis: Any = sys.modules.get("hypothesis.core")
        if hypothesis and getattr(hypothesis, "global_force_seed", 0) is None:
            hypothesis.global_force_seed = job["seed"]
        if job["randomly_seed"] is not None:
            self._config.option.randomly_seed = job["randomly_seed"]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        frameworks.wait_for_device(self._seat.place)

    def _use_own_temporary_folder(self, job: Message) -> None:
        factory: Any = getattr(self._config, "_tmp_path_factory", None)
        folder = Path(f"{job['folder']}-rank{self._seat.place.rank}-{job['restarts']}")
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # on another machine it is not there yet
        factory._given_basetemp, factory._basetemp = folder, None

    def _has_group(self) -> bool:
        return self._seat.place.framework != "torch" or bool(
            sys.modules["torch.distributed"].is_initialized()
        )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        failed = not (report.passed or report.skipped)  # plugins invent outcomes, such as "rerun"
        seat, text = self._seat, report.longreprtext[-MAX_MESSAGE_TEXT:] if failed else ""
        crash = getattr(report.longrepr, "reprcrash", None)
        summary = crash.message if crash else getattr(report.longrepr, "errorstring", text)
        is_subtest = hasattr(report, "context")
        if not is_subtest:
            seat.tell("report", report=self._serialised(report))
        if failed or (report.skipped and hasattr(report, "wasxfail")):
            self._session.shouldstop = "these ranks will be replaced"  # so pytest tears down every fixture
        if failed:
            self._before_post_mortem(summary)
            summary = f"{report.head_line}: {summary}" if is_subtest else summary
            place = f"{crash.path}:{crash.lineno}" if crash else ""
            seat.tell(
                "failed", phase=report.when, summary=summary[:MAX_MESSAGE_TEXT], detail=text, place=place
            )
        elif report.skipped and not is_subtest:
            if hasattr(report, "wasxfail"):
                seat.tell("withdrew", outcome="xfailed", reason=report.wasxfail)
            else:
                reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
                seat.tell("withdrew", outcome="skipped", reason=reason.removeprefix("Skipped").lstrip(": "))

    def _serialised(self, report: pytest.TestReport) -> dict[str, Any]:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        sections = [(title, _capped(text)) for title, text in report.sections]
        return {**data, "sections": sections, **({"longrepr": None} if report.failed else {})}

    def _before_post_mortem(self, summary: str) -> None:
        manager = self._config.pluginmanager
        if manager.has_plugin("pdbinvoke"):
            if blames_a_peer(summary):
                manager.unregister(name="pdbinvoke")
            else:
                self._seat.tell("debugger", active=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._seat.tell("teardown")

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if self._is_testing:  # the supervisor has those of the collection already
            self._seat.tell(
                "warning",
                text=str(warning_message.message)[:10_000],
                module=warning_message.category.__module__,
                category=warning_message.category.__name__,
                file=warning_message.filename,
                line=warning_message.lineno,
            )

    def pytest_enter_pdb(self) -> None:
        self._seat.tell("debugger", active=True)

    def pytest_leave_pdb(self) -> None:
        self._seat.tell("debugger", active=False)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        self._seat.tell("limit", seconds=settings.timeout)
        return True


class _SupervisorsInput(io.TextIOBase):
    """Standard input, for the debugger alone: anything else that reads it would stall every rank."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__name__") not in ("pdb", "bdb"):
            frame = frame.f_back
        if not frame:
            return ""
        self._seat.tell("debugger", active=True)
        self._seat.tell("input")
        return str((self._seat.channel.receive() or {}).get("text", ""))

    def read(self, size: int | None = -1, /) -> str:
        return ""


def _capped(text: str) -> str:
    kept = KeptOutput()
    kept.add(text.encode(errors="backslashreplace"))
    return kept.text()


def _start_coverage(seat: Seat, settings: dict[str, Any]) -> None:
    import coverage

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        measured = coverage.Coverage(data_suffix=True, **settings)
        measured.set_option(
            "run:disable_warnings", ["module-not-measured", "module-not-imported", "no-data-collected"]
        )
        measured.start()
    seat.before_done.append(measured.save)  # ranks end by a kill
