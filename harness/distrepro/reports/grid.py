"""Arranges results as cases by versions: what the Markdown and HTML reports both show."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from distrepro.cases.model import Case, CaseFile, case_file, is_intended
from distrepro.errors import UserError
from distrepro.grouping import grouped
from distrepro.reports import terminal
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.setups import backend_of
from distrepro.results.storage import load_recorded
from distrepro.text import count

MAX_CELLS = 200_000


@dataclass(frozen=True)
class Cell(ranges.Runs):
    column: str  # a version or a commit

    @property
    def label(self) -> str:
        verdict = self.verdict.replace("-", " ") + (" (inferred, not run)" if self.inferred else "")
        return ", ".join([verdict, *(f"{name} broken" for name in self.broken)])

    @property
    def broken(self) -> list[str]:
        outcomes = {"our patch": self.fix, "workaround": self.workaround}
        return [name for name, outcome in outcomes.items() if outcome == "broken"]


@dataclass(frozen=True)
class Row:
    id: str
    file: CaseFile | None  # None for a script, or a case that is not at hand
    history: str
    is_open: bool
    remedies: str  # how our patch and the workaround did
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
    later = later_releases(results)
    return [_grid(package, packages[package], cases, later[package]) for package in sorted(packages)]


def later_releases(results: Sequence[Result]) -> dict[str, set[Version]]:
    """Each package's recorded releases beyond these results. Where there are any, no bug is called open."""
    own, recorded = ranges.versions_by_package(results), ranges.versions_by_package(load_recorded())
    newest = {result.package: Version("0") for result in results} | {name: max(own[name]) for name in own}
    return {name: {version for version in recorded[name] if version > newest[name]} for name in newest}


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
    runs = count(sum(not result.inferred for result in results), "run")
    cases = count(len({result.case for result in results}), "case")  # one may serve two packages
    return f"{runs} of {cases}: {terminal.totals(results)}." if results else "No results."


def first_changed(fields: Mapping[str, Any]) -> list[str]:
    commits = fields.get("first_changed")
    return [str(commit) for commit in commits] if isinstance(commits, list) else []


def _grid(
    package: str, results: Sequence[Result], cases: Mapping[str, CaseFile], later: set[Version]
) -> Grid:
    released = sorted(ranges.versions_by_package(results)[package])
    labels: dict[object, str] = {version: str(version) for version in released}
    for result in results:
        unordered = f"@{result.commit[:10]}" if result.commit else result.version or "no version"
        labels.setdefault(_place(result), unordered)
    rows, known = [], [*released, *later]
    for (_, case_id), group in ranges.by_case(results).items():
        places = grouped(group, _place)
        cells = [Cell(ranges.deciding_first(places.get(place, ())), label) for place, label in labels.items()]
        file = case_file(cases, package, case_id)
        history = ranges.describe(group, known, is_intended(file))
        is_open = ranges.is_open(group, known, is_intended(file))
        rows.append(Row(case_id, file, history, is_open, terminal.remedies_summary(group), cells))
    return Grid(package, list(labels.values()), rows)


def _place(result: Result) -> object:
    return ranges.release_version(result) or (result.commit, "" if result.commit else result.version)
