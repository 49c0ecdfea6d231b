"""What hunts found, for a terminal and for a job summary."""

from collections.abc import Sequence

from rich.text import Text

from distrepro.hunting.candidates import Candidate
from distrepro.hunting.outcomes import FAILURES, UNFINISHED, Kind
from distrepro.hunting.report import HuntReport, options_text, value_text
from distrepro.hunting.search import SearchEnd
from distrepro.reports import markdown
from distrepro.reports.terminal import print_lines
from distrepro.text import count, one_line, printable

_STYLES = {"silent": "bold red", "crash": "red", "hang": "red"}
_ENDINGS: dict[Kind, str] = {
    "refused": "refused by the framework",
    "skipped": "did not apply",
    "unfit": "did not fit this release",
    "upstream": "failed without our fixes too",
    "slow": "too slow to finish",
    "cut off": "cut off",
}
_MOST_VALUES = 8
_WIDTH = 600


def print_reports(reports: Sequence[HuntReport]) -> None:
    """The candidates of all hunts, the silent ones first, and then what each hunt covered."""
    lines = []
    for report, candidate in _candidates(reports):
        failure = candidate.failure
        known = f"known: {candidate.known}" if candidate.known else "no case explains it"
        heading = f"in {report.title}, {count(candidate.examples, 'example')}; {known}"
        body = [f"with {options_text(failure.options)}", candidate.detail]
        body += [f"also with {options_text(each.options)}" for each in candidate.similar]
        lines.append(Text.assemble((failure.kind, _STYLES[failure.kind]), " ", one_line(heading)))
        lines += [Text(f"    {one_line(line, _WIDTH)}") for line in body]
        lines += [Text(f"    {printable(report.command(failure.options))}", "dim"), Text()]
    for report in reports:
        first, *rest = _summary(report)
        lines += [Text(first), *(Text(f"    {line}") for line in rest)]
    print_lines(lines)


def print_example(reports: Sequence[HuntReport]) -> None:
    """How the one example that was asked for ended on each release, with all its evidence."""
    lines = []
    for report in reports:
        lines += [f"{report.title} could not run: {report.obstacle}"] if report.obstacle else []
        for outcome in report.findings.first_of_kind.values():
            ending = _ENDINGS.get(outcome.kind, outcome.kind)
            lines += [outcome.evidence, ""] if outcome.evidence else []
            lines += [f"{report.title}, with {options_text(outcome.options)}: {ending}"]
        for each in report.candidates:
            lines += [each.detail, f"known: {each.known}" if each.known else "no case explains it"]
    print_lines(Text(printable(line)) for line in lines)


def as_markdown(reports: Sequence[HuntReport]) -> str:
    blocks = []
    for report, candidate in _candidates(reports):
        failure, known = candidate.failure, f", known as {candidate.known}" if candidate.known else ""
        what = markdown.text(f"{failure.kind} in {report.title}{known}: {candidate.detail}")
        blocks.append(f"- {what}\n  {markdown.code(report.command(failure.options))}")
    for report in reports:
        blocks.append("\n" + "\n\n".join(map(markdown.text, _summary(report))))
    return "\n".join(["#### Hunts", "", *blocks]) + "\n"


def _candidates(reports: Sequence[HuntReport]) -> list[tuple[HuntReport, Candidate]]:
    found = [(report, candidate) for report in reports for candidate in report.candidates]
    return sorted(found, key=lambda pair: FAILURES.index(pair[1].failure.kind))


def _summary(report: HuntReport) -> list[str]:
    findings, title = report.findings, one_line(report.title)
    obstacle = one_line(report.obstacle, _WIDTH)
    if obstacle and not findings.examples:
        return [f"{title} did not run: {obstacle}"]
    counts = findings.counts
    parts = [f"{counts['passed']} passed", f"{sum(counts[kind] for kind in FAILURES)} failed"]
    parts += [f"{counts[kind]} {words}" for kind, words in _ENDINGS.items() if counts[kind]]
    ran = f"{count(findings.examples, 'example')} in {findings.seconds:.0f} s, with seed {report.seed}"
    lines = [f"{title}: {count(len(findings.candidates), 'candidate')} from {ran}: {', '.join(parts)}"]
    lines += [f"it could not go on: {obstacle}"] if obstacle else []
    if findings.end in (SearchEnd.OVERTIME_UP, SearchEnd.INTERRUPTED):
        lines.append(f"it was stopped, since {findings.end.value}")
    for unfinished in filter(None, map(findings.first_of_kind.get, UNFINISHED)):
        lines.append(f"the first that was {_ENDINGS[unfinished.kind]}: {report.command(unfinished.options)}")
    if unfit := findings.first_of_kind.get("unfit"):
        lines.append(f"the first that did not fit: {one_line(unfit.cause)}: {report.command(unfit.options)}")
    if findings.unconfirmed:
        lines.append(f"{findings.unconfirmed_count} failed and were not seen to fail again, such as:")
        lines += [f"  {each.detail}: {report.command(each.options)}" for each in findings.unconfirmed]
    return [*map(printable, lines), printable(_unexercised(report))]


def _unexercised(report: HuntReport) -> str:
    parts = []
    for name, values in report.unexercised.items():
        shown = [value_text(value) for value in values[:_MOST_VALUES]]
        more = f", and {len(values) - _MOST_VALUES} more" if len(values) > _MOST_VALUES else ""
        is_whole = len(values) == len(report.space.options[name].values)
        parts.append(name if is_whole else f"{name} ({', '.join(shown)}{more})")
    return f"never exercised: {'; '.join(parts)}" if parts else "every value that it varies was exercised"
