"""What hunts found, for a terminal and for a job summary."""

from collections.abc import Sequence

from rich.text import Text

from distrepro.cases.model import CaseFile
from distrepro.hunting.candidates import Candidate
from distrepro.hunting.known.leads import Lead
from distrepro.hunting.outcomes import FAILURES, UNFINISHED, Kind
from distrepro.hunting.report import HuntReport, options_text, value_text
from distrepro.hunting.search import SearchEnd
from distrepro.reports import markdown
from distrepro.reports.terminal import print_lines
from distrepro.text import count, one_line, printable

_STYLES = {"silent": "bold red", "crash": "red", "hang": "red"}
_ENDINGS: dict[Kind, str] = {
    "refused": "refused by the framework",
    "needs a GPU": "needed more than gloo and the CPU offer",
    "skipped": "did not apply",
    "unfit": "did not fit this release",
    "upstream": "failed without our fixes too",
    "slow": "too slow to finish",
    "cut off": "cut off",
}
_MOST_VALUES = 8
_WIDTH = 600
_NEW = "no known bug explains it"

Found = tuple[HuntReport, Candidate]


def print_reports(reports: Sequence[HuntReport]) -> None:
    """What is new, then a line for each known bug, and then what each hunt covered."""
    found = candidates_of(reports)
    lines = candidate_lines(found)
    if found and all(candidate.known for _, candidate in found):
        lines.insert(0, Text("Nothing new was found.", "bold"))
    print_lines([*lines, *summary_lines(reports)])


def candidate_lines(found: Sequence[Found]) -> list[Text]:
    lines = [line for report, each in found if not each.known for line in _in_full(report, each)]
    if known := _known_rows(found):
        lines.append(Text("Known bugs (`--ignore ID` accepts one):", "bold"))
        lines += [Text.assemble("  ", (f"{kind:<6}", _STYLES[kind]), "  ", words) for kind, words in known]
        lines.append(Text())
    return lines


def summary_lines(reports: Sequence[HuntReport]) -> list[Text]:
    lines = []
    for report in reports:
        first, *rest = _summary(report)
        lines += [Text(first), *(Text(f"    {line}") for line in rest)]
    return lines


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
            lines += [
                each.detail,
                *([f"known: {words}" for _, words in _known_rows([(report, each)])] or [_NEW]),
            ]
    print_lines(Text(printable(line)) for line in lines)


def as_markdown(reports: Sequence[HuntReport]) -> str:
    blocks, found = [], candidates_of(reports)
    for report, candidate in (pair for pair in found if not pair[1].known):
        failure = candidate.failure
        what = markdown.text(f"{failure.kind} in {report.title}: {candidate.detail}")
        blocks.append(f"- {what}\n  {markdown.code(report.command(failure.options))}")
    if known := dict.fromkeys(bug.id for _, candidate in found for bug in candidate.known):
        lead_in = "Known bugs too" if blocks else "Nothing new was found. Known bugs"
        blocks.append(f"\n{lead_in}: {markdown.text(', '.join(known))}.")
    for report in reports:
        blocks.append("\n" + "\n\n".join(map(markdown.text, _summary(report))))
    return "\n".join(["#### Hunts", "", *blocks]) + "\n"


def candidates_of(reports: Sequence[HuntReport]) -> list[Found]:
    found = [(report, candidate) for report in reports for candidate in report.candidates]
    return sorted(found, key=lambda pair: FAILURES.index(pair[1].failure.kind))


def _in_full(report: HuntReport, candidate: Candidate) -> list[Text]:
    failure = candidate.failure
    heading = f"in {report.title}, {count(candidate.examples, 'example')}; {_NEW}"
    body = [f"with {options_text(failure.options)}", candidate.detail]
    body += [f"also with {options_text(each.options)}" for each in candidate.similar]
    return [
        Text.assemble((failure.kind, _STYLES[failure.kind]), " ", one_line(heading)),
        *(Text(f"    {one_line(line, _WIDTH)}") for line in body),
        Text(f"    {printable(report.command(failure.options))}", "dim"),
        Text(),
    ]


def _known_rows(found: Sequence[Found]) -> list[tuple[str, str]]:
    """Each bug's kind and line. One that showed in several ways gets those of the first."""
    rows: dict[tuple[str, str], tuple[str, str]] = {}
    for report, candidate in found:
        aside = ", ".join(filter(None, [f"{report.hunt.package} {report.version}", report.excuse(candidate)]))
        for bug in candidate.known:
            line = one_line(f"{bug.id} ({aside}): {bug_with_remedy(bug, candidate)}", _WIDTH)
            rows.setdefault((bug.id, aside), (candidate.failure.kind, line))
    return list(rows.values())


def bug_with_remedy(bug: CaseFile | Lead, candidate: Candidate) -> str:
    if isinstance(bug, Lead):
        needed = {name: value for name, value in candidate.failure.options.items() if name in bug.needs}
        return f"{bug.what} " + (f"It needs {options_text(needed)}." if needed else "No cure is known.")
    if bug.fix_line:
        return f"{bug.case.title}. Patch: {bug.fix_line}"
    if bug.case.workaround:
        return f"{bug.case.title}. {bug.case.workaround}"
    return f"{bug.case.title}. `distrepro show {bug.id}` says which releases have it."


def _summary(report: HuntReport) -> list[str]:
    findings, title = report.findings, one_line(report.title)
    obstacle = one_line(report.obstacle, _WIDTH)
    if obstacle and not findings.examples:
        return [f"{title} did not run: {obstacle}"]
    counts = findings.counts
    parts = [f"{counts['passed']} passed", f"{sum(counts[kind] for kind in FAILURES)} failed"]
    parts += [f"{counts[kind]} {words}" for kind, words in _ENDINGS.items() if counts[kind]]
    ran = f"{count(findings.examples, 'example')} in {findings.seconds:.0f} s, with seed {report.seed}"
    known = sum(bool(each.known) for each in findings.candidates)
    found = f"{count(len(findings.candidates) - known, 'new candidate')} and {known} known"
    lines = [f"{title}: {found}, from {ran}: {', '.join(parts)}"]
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
