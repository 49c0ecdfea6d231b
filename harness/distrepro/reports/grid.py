"""Arranges results as cases by versions: what the Markdown and HTML reports both show."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from distrepro.cases.model import Case, CaseFile, case_file
from distrepro.errors import UserError
from distrepro.grouping import grouped
from distrepro.reports.terminal import fix_summary
from distrepro.results import ranges
from distrepro.results.model import Result, Verdict
from distrepro.results.setups import backend_of
from distrepro.text import count

MAX_CELLS = 200_000


@dataclass(frozen=True)
class Cell(ranges.Runs):
    column: str  # a version or a commit

    @property
    def label(self) -> str:
        inferred = " (inferred, not run)" if self.inferred else ""
        return self.verdict.replace("-", " ") + inferred + (", fix broken" if self.fix == "broken" else "")


@dataclass(frozen=True)
class Row:
    id: str
    file: CaseFile | None  # None for a script, or a case that is not at hand
    history: str
    fix: str
    cells: Sequence[Cell]

    @property
    def case(self) -> Case | None:
        return self.file.case if self.file else None


@dataclass(frozen=True)
class Grid:
    package: str
    columns: Sequence[str]
    rows: Sequence[Row]


def grids(results: Sequence[Result], cases: Mapping[str, CaseFile]) -> list[Grid]:
    packages = grouped(results, lambda result: result.package)
    sizes = [len({r.case for r in group}) * len(set(map(_place, group))) for group in packages.values()]
    if sum(sizes) > MAX_CELLS:
        raise UserError(f"the report would pass the limit of {MAX_CELLS} cells; report on fewer results")
    return [_grid(package, packages[package], cases) for package in sorted(packages)]


def repeat_command(result: Result) -> str:
    """The result's own command, or the one that its fields imply. Empty for a commit: its URL is unknown."""
    if result.command or result.commit:
        return result.command
    what = ["--case", result.case, "--nproc", str(result.world_size)]
    what += ["--backend", backend_of(result)] if "backend" in result.environment else []
    if not result.version:
        return shlex.join(["distrepro", "check", *what])
    # A bare version, since zsh expands a word that starts with "=".
    version = str(ranges.release_version(result) or result.version)
    return shlex.join(["distrepro", "matrix", result.package, "--versions", version, *what])


def totals(results: Sequence[Result]) -> str:
    run = [result for result in results if not result.inferred]
    verdicts = Counter(result.verdict for result in run)
    counts = ", ".join(f"{verdicts[v]} {v.replace('-', ' ')}" for v in get_args(Verdict) if verdicts[v])
    cases = count(len({(result.package, result.case) for result in results}), "case")
    sentences = [f"{count(len(run), 'run')} of {cases}" + (f": {counts}" if counts else "")]
    if inferred := len(results) - len(run):
        sentences.append(f"{inferred} more inferred, not run")
    if broken := sum(result.fix == "broken" for result in run):
        sentences.append(f"A fix is broken in {count(broken, 'run')}")
    return ". ".join(sentences) + "."


def first_changed(fields: Mapping[str, Any]) -> list[str]:
    commits = fields.get("first_changed")
    return [str(commit) for commit in commits] if isinstance(commits, list) else []


def _grid(package: str, results: Sequence[Result], cases: Mapping[str, CaseFile]) -> Grid:
    released = sorted(ranges.versions_by_package(results)[package])
    labels: dict[object, str] = {version: str(version) for version in released}
    for result in results:
        unordered = f"@{result.commit[:10]}" if result.commit else result.version or "no version"
        labels.setdefault(_place(result), unordered)
    rows = []
    for (_, case_id), group in ranges.by_case(results).items():
        places = grouped(group, _place)
        cells = [Cell(ranges.deciding_first(places.get(place, ())), label) for place, label in labels.items()]
        history, fix = ranges.describe(group, released), fix_summary(group)
        rows.append(Row(case_id, case_file(cases, package, case_id), history, fix, cells))
    return Grid(package, list(labels.values()), rows)


def _place(result: Result) -> object:
    return ranges.release_version(result) or (result.commit, "" if result.commit else result.version)
