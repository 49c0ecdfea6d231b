"""Results as Markdown, short enough for a CI job's summary: one line a range of releases."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from distrepro.cases.model import CaseFile
from distrepro.reports.grid import Cell, Grid, Row, first_changed, grids, repeat_command, totals
from distrepro.results.model import Result
from distrepro.text import one_line, printable

# An underscore inside a word starts no emphasis. The rest keeps GitHub from making links, mentions and maths.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def render(results: Sequence[Result], cases: Mapping[str, CaseFile], fields: Mapping[str, Any]) -> str:
    blocks = ["# distrepro report", totals(results)]
    if commits := first_changed(fields):
        where = "at" if len(commits) == 1 else "at one of"
        blocks.append(f"The verdict first changes {where} {', '.join(map(code, commits))}.")
    for grid in grids(results, cases):
        blocks += _package(grid)
    return "\n\n".join(blocks) + "\n"


def text(words: str, width: int = 2000) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(words, width))


def code(words: str) -> str:
    """Not for a table's cell, which a pipe would end."""
    content = printable(words).replace("\n", "\\n")
    fence = "`" * (1 + max(map(len, re.findall("`+", content)), default=0))
    space = " " if "`" in content or content != content.strip() else ""
    return f"{fence}{space}{content}{space}{fence}" if content else ""


def link(label: str, address: str) -> str:
    return f"[{text(label)}]({quote(address, safe=':/?#=%&@+,;')})" if address else text(label)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])


def _package(grid: Grid) -> Iterator[str]:
    yield f"## {text(grid.package)}"
    yield table(["case", "bug", "upstream's releases", "patch or workaround"], map(_overview, grid.rows))
    for row in grid.rows:
        yield from _case(row)


def _overview(row: Row) -> list[str]:
    return [text(row.id), text(row.case.title) if row.case else "", text(row.history), text(row.remedies)]


def _case(row: Row) -> Iterator[str]:
    yield f"### {link(row.id, row.case.link if row.case else '')}"
    if row.file and row.file.report_note:
        yield f"**Upstream:** {row.file.report_note}"
    if row.case:
        yield f"**Trigger:** {text(row.case.when)} **Harm:** {text(row.case.harm)}"
    if row.file and row.file.fix_line:
        yield f"**Our patch:** {code(row.file.fix_line)}"
    if row.case and row.case.workaround:
        yield f"**Workaround:** {text(row.case.workaround)}"
    spans = [list(cells) for _, cells in itertools.groupby(row.cells, _span_key)]
    yield "\n".join(line for span in spans if span[0].results for line in _span(span))


def _span_key(cell: Cell) -> tuple[str, str]:
    """Commits have no order, so each stands alone."""
    ordered = bool(cell.results) and cell.results[0].version and not cell.results[0].commit
    return cell.label, "" if ordered else cell.column


def _span(cells: Sequence[Cell]) -> Iterator[str]:
    first, last = cells[0], cells[-1]
    versions = text(last.column) if first is last else f"{text(first.column)} to {text(last.column)}"
    yield f"- **{last.label}**: {versions}"
    result = last.results[0]
    if result.detail and result.verdict != "not-affected":
        yield f"  - On {text(last.column)}: {code(one_line(result.detail, 600))}"
    if broken := next((r for r in last.results if r.fix == "broken" and r.fix_detail), None):
        yield f"  - With our patch: {code(one_line(broken.fix_detail, 600))}"
    if broken := next((r for r in last.results if r.workaround == "broken" and r.workaround_detail), None):
        yield f"  - With the workaround: {code(one_line(broken.workaround_detail, 600))}"
    if command := repeat_command(result):
        yield f"  - {'Run' if result.inferred else 'Repeat'}: {code(command)}"
