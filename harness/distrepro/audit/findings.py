"""Looks pins up in results. It runs nothing, and calls a version clear only where a run did."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from packaging.version import Version

from distrepro.audit.ignoring import ignored_for
from distrepro.audit.pins import read_pins
from distrepro.audit.pins.combining import effective_pins
from distrepro.audit.pins.model import Pin
from distrepro.audit.triggers import Relevance, relevance_of
from distrepro.cases.model import CaseFile, case_file
from distrepro.configurations.model import Configuration
from distrepro.errors import UserError
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.ranges import Release
from distrepro.text import one_line
from distrepro.versions import release_of

Status = Literal["affected", "may be affected", "not tested", "clear where tested", "clear"]
STATUSES = get_args(Status)  # the worst first


@dataclass(frozen=True)
class Bug:
    id: str
    file: CaseFile | None  # None where only its results are at hand
    releases: Sequence[Release]
    is_open: bool = False


@dataclass(frozen=True)
class Finding:
    """One bug and one pin."""

    pin: Pin
    bug: Bug
    status: Status
    reason: str = ""
    affected: Sequence[Release] = ()  # the releases that give the status
    result: Result | None = None  # the pinned release's own
    relevance: Relevance | None = None  # None where no configuration was given
    ignored_by: str = ""  # the option or the file

    @property
    def counts(self) -> bool:
        """Whether it bears on the exit status."""
        return not self.ignored_by and (self.relevance is None or self.relevance.can_trigger)

    @property
    def needs_action(self) -> bool:
        return self.status in ("affected", "may be affected")

    @property
    def upgrade(self) -> Release | None:
        """The lowest release that a run showed to be clear, above the affected ones."""
        return next((release for release in self._later() if release.clear), None)

    @property
    def comes_back(self) -> Release | None:
        after_upgrade = itertools.dropwhile(lambda release: not release.clear, self._later())
        return next((release for release in after_upgrade if release.affected), None)

    @property
    def fix_line(self) -> str | None:
        usable = self.needs_action and self.runs.fix != "broken"
        return self.bug.file.fix_line if self.bug.file and usable else None

    @property
    def runs(self) -> ranges.Runs:
        return ranges.Runs(tuple(result for release in self.affected for result in release.results))

    def to_result(self) -> Result:
        """In the results format, where all that was not looked up exactly is inconclusive."""
        exact = self.pin.exact
        facts = {
            "status": self.status,
            "pin": self.pin.package + self.pin.text,
            "condition": self.pin.condition,
            "where": self.pin.where,
            "clear_in": self.upgrade and str(self.upgrade.version),
            "fix_line": self.fix_line,
            "when": self.bug.file and self.bug.file.case.when,
            "harm": self.bug.file and self.bug.file.case.harm,
            "can_trigger": self.relevance and self.relevance.can_trigger,
            "ignored": bool(self.ignored_by),
        }
        version, detail = str(exact) if exact else None, f"{self.status}: {self.reason}"
        blank = Result(self.bug.id, self.pin.package, version, DEFAULT_RANKS, "inconclusive", "none", detail)
        result = self.result or blank
        return replace(result, extra={**result.extra, "audit": facts})

    def _later(self) -> list[Release]:
        if not self.affected:
            return []
        return [release for release in self.bug.releases if release.version > self.affected[-1].version]


@dataclass(frozen=True)
class Audit:
    findings: Sequence[Finding]
    packages_read: Sequence[str]
    packages_covered: Sequence[str]
    configurations: Sequence[Configuration]

    @property
    def needs_action(self) -> bool:
        return any(finding.needs_action and finding.counts for finding in self.findings)

    @property
    def is_undecided(self) -> bool:
        untested = all(finding.status == "not tested" for finding in self.findings)
        return untested and any(finding.counts for finding in self.findings)


def audit(
    paths: Iterable[Path],
    results: Sequence[Result],
    cases: Mapping[str, CaseFile],
    configurations: Sequence[Configuration] = (),
    ignore: Sequence[str] = (),
) -> Audit:
    bugs = bugs_by_package(results, cases)
    ids = {bug.id for group in bugs.values() for bug in group}
    relevances = {
        (package, bug.id): relevance_of(bug.file.case if bug.file else None, configurations)
        for package, group in bugs.items()
        for bug in group
        if configurations
    }
    findings = []
    names: set[str] = set()
    for path in dict.fromkeys(paths):
        pins = read_pins(path)
        names.update(pin.package for pin in pins if pin.package.strip("-"))  # `-e .` has no name
        ignored = ignored_for(path, ignore, ids)
        for pin in effective_pins(pins, bugs):
            findings += [
                replace(
                    look_up(pin, bug),
                    relevance=relevances.get((pin.package, bug.id)),
                    ignored_by=ignored.get(bug.id, ""),
                )
                for bug in bugs[pin.package]
            ]
    if not names:
        raise UserError("the files name no package, so there is nothing to look up")
    return Audit(findings, sorted(names), sorted(bugs), configurations)


def look_up(pin: Pin, bug: Bug) -> Finding:
    if pin.unreleased:
        return Finding(pin, bug, "not tested", pin.unreleased)
    if version := pin.exact:
        return _look_up_version(pin, bug, version)
    return _look_up_range(pin, bug)


def bugs_by_package(results: Sequence[Result], cases: Mapping[str, CaseFile]) -> dict[str, list[Bug]]:
    known = ranges.versions_by_package(results)
    groups = ranges.by_case(results)
    for file in cases.values():
        for case in file.on_each_package():
            groups.setdefault((case.package, case.id), [])
    bugs = defaultdict(list)
    for (package, case_id), group in sorted(groups.items()):
        releases = ranges.releases(group, known[package])
        is_open = ranges.is_open(group, known[package])
        bugs[package].append(Bug(case_id, case_file(cases, package, case_id), releases, is_open))
    return dict(bugs)


def _look_up_version(pin: Pin, bug: Bug, version: Version) -> Finding:
    run = {release.version: release for release in bug.releases if release.results}
    release = run.get(version) or run.get(Version(version.public))
    if release is None:
        return Finding(pin, bug, "not tested", f"{version} was never run")
    seen = release.verdict.replace("-", " ")
    affected = [release] if release.verdict == "affected" else []
    unsure: Status = "may be affected" if affected else "not tested"
    if release.version not in (version, release_of(version)):
        basis = "inferred to be " if release.inferred else ""
        reason = f"+{version.local} may be other code than {release.version}, which is {basis}{seen}"
        return Finding(pin, bug, unsure, reason, affected)
    result = release.results[0]
    if release.inferred:
        reason = f"{seen} by inference from its neighbours, not run"
        return Finding(pin, bug, unsure, reason, affected, result)
    if release.verdict == "inconclusive":
        return Finding(pin, bug, "not tested", f"inconclusive: {one_line(result.detail, 200)}", (), result)
    return Finding(pin, bug, "affected" if affected else "clear", "", affected, result)


def _look_up_range(pin: Pin, bug: Bug) -> Finding:
    allowed = [release for release in bug.releases if pin.allows(release.version)]
    if affected := [release for release in allowed if release.verdict == "affected"]:
        run = _spans(bug, [release for release in affected if not release.inferred])
        inferred = _spans(bug, [release for release in affected if release.inferred])
        parts = [run and f"affected {run}", inferred and f"{inferred} (inferred to be affected, not run)"]
        return Finding(pin, bug, "may be affected", f"it allows {'; '.join(filter(None, parts))}", affected)
    if undecided := [release for release in allowed if not release.clear]:
        return Finding(pin, bug, "not tested", f"it allows {_spans(bug, undecided)}, where no run decided")
    if not allowed:
        return Finding(pin, bug, "not tested", "no release that it allows was run")
    return Finding(pin, bug, "clear where tested", f"run on {_spans(bug, allowed)}; any other is not tested")


def _spans(bug: Bug, chosen: Sequence[Release]) -> str:
    """Such as "1.0 to 1.2, 1.4". A span never covers a release that was not chosen."""
    versions = {release.version for release in chosen}
    grouped = itertools.groupby(bug.releases, lambda release: release.version in versions)
    return ", ".join(ranges.span_text(list(members)) for inside, members in grouped if inside)
