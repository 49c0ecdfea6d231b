"""Makes one set of pytest reports out of every rank's."""

import sys
import time
from collections import defaultdict
from typing import Any, Literal, TypeVar

import pytest

from distrepro._pytest.messages import Reported, Warned
from distrepro._pytest.supervisor_side.expected_failures import expected_reason
from distrepro._pytest.terminal import warn
from distrepro.grouping import grouped
from distrepro.ranks.supervisor.diagnosis import Cause, full_text
from distrepro.ranks.supervisor.supervision import Outcome
from distrepro.ranks.supervisor.transcript import blames_a_peer
from distrepro.ranks.supervisor.wording import name_ranks
from distrepro.ranks.worker.messages import Note

Phase = Literal["setup", "call", "teardown"]
Kind = TypeVar("Kind", bound=Note)
Reports = list[pytest.TestReport]
_PHASES: list[Phase] = ["setup", "call", "teardown"]


def notes_of(outcome: Outcome, kind: type[Kind]) -> list[tuple[int, Kind]]:
    ranks = outcome.transcript.ranks
    return [(rank.number, note) for rank in ranks for note in rank.notes if isinstance(note, kind)]


def with_reports_checked(outcome: Outcome, config: pytest.Config) -> Outcome:
    """A rank has passed only if it has reported on each phase, whatever it says at its end."""
    if outcome.causes or outcome.agreed == "restart":
        return outcome
    for rank in outcome.transcript.ranks:
        said = {
            note.report["when"]: note.report["outcome"] for note in rank.notes if isinstance(note, Reported)
        }
        has_call = said.get("setup") == "passed" and not config.getoption("setuponly", False)
        if missing := [when for when in _PHASES if when not in said and (has_call or when != "call")]:
            headline = f"rank {rank.number} failed: it gave no report of the test's {missing[0]}"
            body = "A plugin or a mock has kept pytest from reporting there, so the outcome is not known."
            return Outcome(outcome.transcript, [Cause("failed", headline, body, phase="start")])
    return outcome


def merge_reports(item: pytest.Item, outcome: Outcome, began: float) -> Reports:
    by_phase: dict[str, list[dict[str, Any]]] = defaultdict(list)
    latest: dict[int, dict[str, Any]] = {}
    for number, note in notes_of(outcome, Reported):
        by_phase[note.report["when"]].append(note.report)
        latest[number] = note.report
    if not outcome.causes:
        reports = [_restored(item, by_phase[when]) for when in _PHASES if by_phase[when]]
    elif _only_teardown_failed(outcome, by_phase):
        reports = [_restored(item, by_phase[when]) for when in ("setup", "call") if by_phase[when]]
        reports.append(_report(item, "teardown", "failed", full_text(outcome.causes), began))
    else:
        causes = sorted(outcome.causes, key=lambda cause: cause.phase == "teardown")
        phase: Phase = "setup" if causes[0].phase == "setup" else "call"
        reports = failed_reports(item, phase, full_text(causes), began)
    if (reason := expected_reason(outcome)) is not None:
        last_failed = [report for report in reports if report.failed][-1]
        last_failed.outcome, last_failed.wasxfail = "skipped", reason
    sections = _sections(outcome, latest, item.config.getoption("capture") != "no")
    properties: list[Any] = []
    for number in sorted(latest):
        pairs = map(tuple, latest[number]["user_properties"])
        properties += [pair for pair in pairs if pair not in properties]
    for report in reports:
        own = by_phase[report.when or ""]
        if own and (not report.failed or len(own) == len(outcome.transcript.ranks)):
            report.duration = max(each["duration"] for each in own)
        # junitxml takes the output from the last report; pytest prints it from the call's, or a failed one.
        report.sections = sections if report.when != "setup" or not report.passed else []
        report.user_properties = properties
    return reports


def _only_teardown_failed(outcome: Outcome, by_phase: dict[str, list[dict[str, Any]]]) -> bool:
    """Every rank got through the test itself, and with the same outcome."""
    size = len(outcome.transcript.ranks)
    before = [by_phase[when] for when in ("setup", "call") if by_phase[when]]
    return (
        all(cause.phase == "teardown" for cause in outcome.causes)
        and all(len(reports) == size for reports in before)
        and len({rank.withdrawal and rank.withdrawal.outcome for rank in outcome.transcript.ranks}) == 1
    )


def _restored(item: pytest.Item, by_rank: list[dict[str, Any]]) -> pytest.TestReport:
    """An unexpected pass speaks for all, though the marker may apply on one rank only."""
    data = max(by_rank, key=lambda data: (data["outcome"] == "failed", "wasxfail" in data))
    report = pytest.TestReport(item.nodeid, item.location, **data)
    if isinstance(report.longrepr, list):
        report.longrepr = tuple(report.longrepr)
    return report


def _sections(outcome: Outcome, latest: dict[int, dict[str, Any]], captured: bool) -> list[tuple[str, str]]:
    sections = []
    for number, rank in enumerate(outcome.transcript.ranks):
        for stream in ("stdout", "stderr"):
            if captured and rank.streams[stream].size:
                sections.append((f"Captured {stream} rank {number}", rank.streams[stream].text()))
        own = latest[number]["sections"] if number in latest else ()
        for title, text in own:
            if rank.only_lost_a_peer:  # torch logs the connection error, which would distract from the cause
                text = "\n".join(line for line in text.splitlines() if not blames_a_peer(line))
            if text:  # pytest prints a section with "teardown" in its title a second time
                sections.append((f"{title.replace('teardown', 'clean-up')} rank {number}", text))
    return sections


def failed_reports(item: pytest.Item, phase: Phase, text: str, began: float) -> Reports:
    phases: list[Phase] = ["setup", "teardown"] if phase == "setup" else _PHASES
    return [
        _report(item, when, "failed", text, began) if when == phase else _report(item, when, "passed")
        for when in phases
    ]


def skipped_reports(item: pytest.Item, reason: str) -> Reports:
    where = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {reason}")
    return [_report(item, "setup", "skipped", where), _report(item, "teardown", "passed")]


def _report(
    item: pytest.Item, when: Phase, outcome: Any, longrepr: Any = None, began: float | None = None
) -> pytest.TestReport:
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    report = pytest.TestReport(item.nodeid, item.location, keywords, outcome, longrepr, when)
    report.stop = time.time()
    report.start = began or report.stop
    report.duration = report.stop - report.start
    return report


def tear_down_local_fixtures(item: pytest.Item, nextitem: pytest.Item | None, reports: Reports) -> None:
    """Unmarked tests before this one have left their wider fixtures for it to end."""
    state = item.session._setupstate
    if state.stack:
        call = pytest.CallInfo.from_call(
            lambda: state.teardown_exact(nextitem), "teardown", (KeyboardInterrupt, pytest.exit.Exception)
        )
        if call.excinfo and reports[-1].passed:
            reports[-1] = pytest.TestReport.from_item_and_call(item, call)


def repeat_warnings(item: pytest.Item, outcome: Outcome) -> None:
    for warned, alike in grouped(notes_of(outcome, Warned), lambda pair: pair[1]).items():
        numbers = {number for number, _ in alike}
        category = getattr(sys.modules.get(warned.module), warned.category, None)
        label = f"[{name_ranks(numbers)}] {'' if category else f'{warned.category}: '}{warned.text}"
        warn(item, label, category or UserWarning, (warned.file, warned.line))
