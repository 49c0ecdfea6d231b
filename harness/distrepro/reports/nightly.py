"""What a nightly run found, for a terminal and for a job summary."""

from collections.abc import Sequence

from distrepro.hunting.report import HuntReport
from distrepro.reports import hunts, markdown
from distrepro.reports.terminal import version_label
from distrepro.results.changes import Change, changes_in
from distrepro.results.model import Result
from distrepro.results.setups import backend_of
from distrepro.text import count, one_line


class Summary:
    def __init__(self, recorded: Sequence[Result], hunted: Sequence[HuntReport]) -> None:
        self._recorded, self._hunted = recorded, hunted
        self._parts: list[str] = []
        self._changes: list[tuple[str, Change]] = []
        self._failures: list[tuple[str, str]] = []
        self.results: list[Result] = []

    def add(self, part: str, results: Sequence[Result]) -> None:
        self._parts.append(part)
        self.results += results
        self._changes += [
            (part, change) for result in results for change in changes_in(result, self._recorded)
        ]

    def add_failure(self, part: str, reason: str) -> None:
        self._parts.append(part)
        self._failures.append((part, reason))

    @property
    def fails(self) -> bool:
        return bool(self._failures) or any(change.fails for _, change in self._changes)

    def text(self) -> str:
        lines = [f"{kind}: {what} [{part}]: {why}" for kind, what, part, why in self._rows()]
        return "\n".join([*lines, self._verdict()])

    def markdown(self) -> str:
        lines = [f"### Nightly: {markdown.text(', '.join(self._parts))}", "", self._verdict()]
        if rows := self._rows():
            cells = [[markdown.text(cell) for cell in row] for row in rows]
            lines += ["", markdown.table(("change", "what", "part", "evidence"), cells)]
        return "\n".join(lines) + "\n" + (f"\n{hunts.as_markdown(self._hunted)}" if self._hunted else "")

    def _rows(self) -> list[tuple[str, str, str, str]]:
        rows = [("not run", "its cases", part, one_line(reason, 600)) for part, reason in self._failures]
        for part, change in sorted(self._changes, key=lambda item: not item[1].fails):
            result, before = change.result, change.before
            was = f"{before.verdict} on {version_label(before)}" if before else "never decided"
            if before and backend_of(before) != backend_of(result):
                was += f" with {backend_of(before)}, not {backend_of(result)}"
            what = f"{result.case} on {result.package} {version_label(result)} is {result.verdict}, was {was}"
            rows.append((change.kind, one_line(what), part, one_line(change.evidence)))
        return rows

    def _verdict(self) -> str:
        counts = f"{count(len(self.results), 'result')}, {count(len(self._changes), 'change')}"
        return f"{'Failed' if self.fails else 'Passed'}: {counts}."
