"""What `vet` prints: what to change first, and then what was and was not checked."""

import linecache
import textwrap
from collections.abc import Iterator, Mapping

from rich.text import Text

from distrepro.grouping import grouped
from distrepro.reports.terminal import output_width, print_lines
from distrepro.text import count, one_line, printable, without_middle
from distrepro.vetting.findings import LEVELS, Finding, Verdict, place_of

_STYLES = {"mistake": "bold red", "warning": "yellow", "note": "dim"}
_LONGEST_FAILURE = 8000  # characters
_INDENT = "    "


def print_verdict(verdict: Verdict, ignored: Mapping[str, str]) -> None:
    print_lines(list(_lines(verdict, ignored)))


def _lines(verdict: Verdict, ignored: Mapping[str, str]) -> Iterator[Text]:
    shown = [each for each in verdict.findings if not each.is_among(ignored)]
    for finding in shown:
        yield from _finding(finding)
    if verdict.failure:
        yield Text("The script did not run through, so this is no pass.", "bold red")
        yield from _wrapped(verdict.failure.advice)
        failure = printable(without_middle(verdict.failure.text, _LONGEST_FAILURE, "\n...\n"))
        yield from map(Text, ["", *failure.splitlines(), ""])
    totals = [
        count(number, level) for level in LEVELS if (number := sum(each.level == level for each in shown))
    ]
    opening = (
        ", ".join(totals)
        if any(each.level == "mistake" for each in shown)
        else ", ".join(["No mistake was found", *totals])
    )
    yield Text(f"{opening}, in {count(verdict.steps, 'step')} on {count(verdict.ranks, 'rank')}.", "bold")
    for change in verdict.changes:
        yield from _wrapped(change)
    if accepted := [each.case or each.kind for each in verdict.findings if each not in shown]:
        yield from _wrapped(f"Found, and ignored as you asked: {', '.join(dict.fromkeys(accepted))}.")
    if passes := [each.kind for each in verdict.checks if each.outcome == "passed"]:
        yield from _wrapped(f"Passed: {', '.join(passes)}.")
    gaps = grouped(
        (each for each in verdict.checks if each.outcome == "not checked"), lambda each: each.reason
    )
    if gaps:
        yield Text("Not checked:")
    for reason, checks in gaps.items():
        kinds = "anything" if len(checks) == len(verdict.checks) else ", ".join(each.kind for each in checks)
        yield from _wrapped(f"- {kinds}: {reason}")


def _finding(finding: Finding) -> Iterator[Text]:
    file, number = place_of(finding.line)
    place = f"{one_line(file)}:{number}: " if number else ""
    yield Text.assemble(place, (finding.level, _STYLES[finding.level]), f": {finding.case or finding.kind}")
    if source := number and linecache.getline(file, number).strip():
        yield Text(f"{_INDENT}{one_line(source, 200)}", "cyan")
    yield from _wrapped(finding.detail, "  ")
    yield from _wrapped(f"Fix: {finding.remedy}", "  ")
    yield Text()


def _wrapped(text: str, indent: str = "") -> Iterator[Text]:
    """A line of code at the end stays in one piece, so that it can be copied."""
    prose, marker, code = one_line(text, 2000).partition(" import distrepro_fixes;")
    wrapper = textwrap.TextWrapper(
        min(output_width(), 110), indent, "  ", break_long_words=False, break_on_hyphens=False
    )
    yield from map(Text, wrapper.wrap(prose))
    if marker:
        yield Text(f"{_INDENT}{marker.strip()}{code}")
