"""Results as tables for a terminal, or for a log."""

import io
import os
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import get_args

from packaging.version import Version
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from distrepro.results import ranges
from distrepro.results.model import Result, Verdict
from distrepro.text import count, one_line

_GAP = "  "
_INDENT = "    "
_LEAST_EVIDENCE = 50  # with less room than this, the evidence goes under its row
_LOG_WIDTH = 240
_STYLES = {
    "affected": "bold red",
    "may be affected": "red",
    "broken": "bold red",
    "not-affected": "green",
    "clear": "green",
    "clear where tested": "green",
    "holds": "green",
    "inconclusive": "yellow",
    "not tested": "yellow",
    "absent": "dim",
    "none": "dim",
}


def print_results(results: Iterable[Result]) -> None:
    print_lines(_table(list(results), output_width()))


def results_table(results: Iterable[Result], width: int, colour: bool) -> str:
    """What `print_results` shows, without the last line break."""
    text = io.StringIO()
    console = Console(file=text, force_terminal=colour, color_system="standard" if colour else None)
    print_lines(_table(list(results), width), console)
    return text.getvalue().rstrip("\n")


def print_ranges(
    results: Iterable[Result], published: Iterable[Version] = (), intended: Container[str] = ()
) -> None:
    """Each case's history on one line, never wrapped. `published` lists the package's releases, if known."""
    given, listed = list(results), set(published)
    known = ranges.versions_by_package(given)
    groups = ranges.by_case(given)
    width = max((cell_len(one_line(case)) for _, case in groups), default=0)
    lines = []
    for (package, case), group in groups.items():
        history = ranges.describe(group, known[package] | listed, case in intended)
        lines.append(Text.assemble((set_cell_size(one_line(case), width), "bold"), _GAP, history))
        run = sum(not release.inferred for release in ranges.releases(group))
        facts = [f"{count(run, 'release')} of {one_line(package)} run"] if run else []
        if line := "; ".join(filter(None, [*facts, remedies_summary(group)])):
            lines.append(Text(" " * width + _GAP + line))
    print_lines(lines or [Text("no results")])


def output_width() -> int:
    """A pipe has no edge, so a log keeps one row a line."""
    if sys.stdout.isatty() or os.environ.get("COLUMNS"):
        return shutil.get_terminal_size().columns
    return _LOG_WIDTH


def styled(word: str) -> Text:
    return Text.assemble((word, _STYLES.get(word, "")))


def version_label(result: Result) -> str:
    if result.commit:
        return f"@{one_line(result.commit[:10])}"
    return one_line(result.version, 60) if result.version else "-"


def fix_summary(results: Sequence[Result]) -> str:
    """How one case's fix did. It is called our patch, since "fixed" is what upstream does."""
    return _remedy_summary("our patch", results, lambda result: result.fix)


def remedies_summary(results: Sequence[Result]) -> str:
    workaround = _remedy_summary("the workaround", results, lambda result: result.workaround)
    return "; ".join(filter(None, [fix_summary(results), workaround]))


def _remedy_summary(name: str, results: Sequence[Result], outcome: Callable[[Result], str]) -> str:
    """Empty where it never ran on an affected version."""
    run = [result for result in results if not result.inferred]
    if broken := dict.fromkeys(version_label(result) for result in run if outcome(result) == "broken"):
        return f"{name} is broken on {', '.join(broken)}"
    affected = [result for result in run if result.verdict == "affected"]
    held = sum(outcome(result) == "holds" for result in affected)
    if not held:
        return ""
    return f"{name} holds" + ("" if held == len(affected) else f" in {held} of {len(affected)} affected runs")


def print_lines(lines: Iterable[Text], console: Console | None = None) -> None:
    console = console or Console()
    text = Text("\n").join(lines)
    # An ASCII-only log must not turn a verdict into an encoding error.
    if text.plain.encode(console.encoding, "replace").decode(console.encoding) != text.plain:
        text = Text(text.plain.encode(console.encoding, "backslashreplace").decode(console.encoding))
    console.print(text, soft_wrap=True)


def _table(results: Sequence[Result], width: int) -> list[Text]:
    if not results:
        return [Text("no results")]
    columns = _columns(results)
    rows = [[cell(result) for cell in columns.values()] for result in results]
    headings = [Text(heading) for heading in [*columns, "evidence"]]
    widths = [max(cell.cell_len for cell in column) for column in zip(headings[:-1], *rows, strict=True)]
    room = width - sum(widths) - len(_GAP) * len(widths)
    beside = room >= _LEAST_EVIDENCE
    below = max(width - len(_INDENT), 20)
    lines = [_row(headings if beside else headings[:-1], widths)]
    lines[0].stylize("bold")
    for result, cells in zip(results, rows, strict=True):
        # The reason for an inconclusive verdict ends in what to do, so it is never cut to the width.
        whole = one_line(result.detail, 600)
        keep_whole = result.verdict == "inconclusive" and len(whole) > room
        if beside and not keep_whole:
            lines.append(_row([*cells, Text(one_line(whole, room))], widths))
        else:
            lines.append(_row(cells, widths))
            lines += _under(whole if result.verdict == "inconclusive" else one_line(whole, below), below)
        for name, outcome, why in (
            ("our patch", result.fix, result.fix_detail),
            ("the workaround", result.workaround, result.workaround_detail),
        ):
            if outcome != "holds" and why:
                lines += _under(f"with {name}: {one_line(why.splitlines()[0], 600)}", below)
    return [*lines, Text(totals(results))]


def _columns(results: Sequence[Result]) -> dict[str, Callable[[Result], Text]]:
    columns: dict[str, Callable[[Result], Text]] = {
        "case": lambda result: Text(one_line(result.case)),
        "package": lambda result: Text(f"{one_line(result.package)} {version_label(result)}"),
        "ranks": lambda result: Text(str(result.world_size)),
        "verdict": lambda result: styled(result.verdict) + (" (inferred)" if result.inferred else ""),
        "patch": lambda result: styled(result.fix),
        "workaround": lambda result: styled(one_line(result.workaround, 20) or "none"),
    }
    if len({result.world_size for result in results}) == 1:
        del columns["ranks"]
    if not any(result.workaround for result in results):
        del columns["workaround"]
    return columns


def _row(cells: Sequence[Text], widths: Sequence[int]) -> Text:
    padded = [cell + " " * (width - cell.cell_len) for cell, width in zip(cells, widths, strict=False)]
    row = Text(_GAP).join([*padded, *cells[len(widths) :]])
    row.rstrip()
    return row


def _under(text: str, width: int) -> list[Text]:
    wrapped = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return [Text(_INDENT + line, "dim") for line in wrapped]


def totals(results: Sequence[Result]) -> str:
    run = [result for result in results if not result.inferred]
    verdicts = Counter(result.verdict for result in run)
    parts = [f"{verdicts[verdict]} {verdict}" for verdict in get_args(Verdict) if verdicts[verdict]]
    if broken := sum(result.fix == "broken" for result in run):
        parts.append(f"{broken} with a broken patch")
    if broken := sum(result.workaround == "broken" for result in run):
        parts.append(f"{broken} with a broken workaround")
    if inferred := len(results) - len(run):
        parts.append(f"{inferred} inferred, not run")
    return ", ".join(parts)
