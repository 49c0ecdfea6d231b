"""Looks pins up in results. It runs nothing, and calls a version clear only where a run did."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from distrepro.audit.ignoring import ignored_for
from distrepro.audit.pins.combining import effective_pins
from distrepro.audit.pins.model import Pin, installed
from distrepro.audit.project import read_project
from distrepro.audit.signs import Signs, signs_in
from distrepro.audit.triggers import Relevance, relevance_of
from distrepro.cases.model import CaseFile, case_file, is_intended
from distrepro.configurations.model import Configuration
from distrepro.errors import UserError
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.ranges import Release
from distrepro.text import one_line
from distrepro.versions import parse_version, release_of

Status = Literal["affected", "may be affected", "not tested", "clear where tested", "clear"]
STATUSES = get_args(Status)  # the worst first
_BEYOND_ALL = Version("9999!0")


@dataclass(frozen=True)
class Bug:
    id: str
    file: CaseFile | None  # None where only its results are at hand
    releases: Sequence[Release]
    is_open: bool = False

    @property
    def kind(self) -> str:
        return self.file.case.kind if self.file else ""

    @property
    def is_intended(self) -> bool:
        return is_intended(self.file)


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
    is_guess: bool = False  # `affected` are its neighbours: what is pinned has no verdict of its own

    @property
    def counts(self) -> bool:
        """Whether it bears on the exit status."""
        can_trigger = self.relevance is None or self.relevance.can_trigger
        return can_trigger and not (self.ignored_by or self.bug.is_intended)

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
        usable = self.needs_action and not any(release.fix == "broken" for release in self.affected)
        return self.bug.file.fix_line if self.bug.file and usable else None

    @property
    def runs(self) -> ranges.Runs:
        run = () if self.is_guess else self.affected
        return ranges.Runs(tuple(result for release in run for result in release.results))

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
    signs: Signs
    files_read: Sequence[Path]  # in folders
    unread: Sequence[str]  # why each of a folder's files of pins could not be read
    left_out: Sequence[Finding] = ()  # the bugs of other features than those asked for

    @property
    def needs_action(self) -> bool:
        return any(finding.needs_action and finding.counts for finding in self.findings)

    @property
    def is_undecided(self) -> bool:
        statuses = {finding.status for finding in self.findings if finding.counts}
        return bool(self.unread) or statuses == {"not tested"}


def audit(
    paths: Iterable[Path],
    results: Sequence[Result],
    cases: Mapping[str, CaseFile],
    configurations: Sequence[Configuration] = (),
    ignore: Sequence[str] = (),
    features: Collection[str] = (),
) -> Audit:
    """Each path is a file of pins, or a project's folder."""
    bugs = bugs_by_package(results, cases)
    ids = {bug.id for group in bugs.values() for bug in group}
    relevances = {
        (package, bug.id): relevance_of(bug.file.case if bug.file else None, configurations)
        for package, group in bugs.items()
        for bug in group
        if configurations
    }
    projects = [read_project(path) for path in dict.fromkeys(paths)]
    partners = _partners(cases)
    findings = []
    for project in projects:
        ignored = ignored_for(project.anchor, ignore, ids)
        pins = [pin for file in project.files for pin in effective_pins(file, bugs)]
        beside = [pin for file in project.files for pin in effective_pins(file, partners)]
        findings += [
            replace(
                look_up(pin, bug, beside),
                relevance=relevances.get((pin.package, bug.id)),
                ignored_by=ignored.get(bug.id, ""),
            )
            for pin in pins
            for bug in bugs[pin.package]
            if not bug.file or bug.file.case.has_any(features)
        ]
    read = (pin.package for project in projects for file in project.files for pin in file)
    unread = [reason for project in projects for reason in project.unread]
    if not (names := {name for name in read if name.strip("-")}):  # `-e .` has no name
        raise UserError(unread[0] if unread else "the files name no package, so there is nothing to look up")
    signs = signs_in(projects, configurations)
    files = [*signs.configurations, *(path for each in projects for path in each.pinning)]
    return Audit(
        findings, sorted(names), sorted(bugs), configurations, signs, files, unread, left_out(findings, bugs)
    )


def look_up(pin: Pin, bug: Bug, beside: Sequence[Pin] = ()) -> Finding:
    """`beside` are the project's other pins, for a bug that needs a pair of versions."""
    if pin.unreleased:
        finding = _look_up_source(pin, bug)
    else:
        finding = _look_up_version(pin, bug, pin.exact) if pin.exact else _look_up_range(pin, bug)
    for needed in map(Requirement, bug.file.case.only_with if bug.file and finding.needs_action else ()):
        partners = [each for each in beside if each.package == canonicalize_name(needed.name)]
        if partners and not any(_may_meet(each, needed.specifier) for each in partners):
            return Finding(pin, bug, "clear", f"the bug needs {needed}, which the project rules out")
        if not any(each.exact and _may_meet(each, needed.specifier) for each in partners):
            reason = "; ".join(filter(None, [finding.reason, f"only with {needed}"]))
            finding = replace(finding, status="may be affected", reason=reason)
    return finding


def found_by_runs(results: Iterable[Result], bugs: Mapping[str, Sequence[Bug]]) -> Iterator[Finding]:
    """What runs on an installation have shown, each with what the record knows of the bug's cure."""
    for result in results:
        bug = next(each for each in bugs[result.package] if each.id == result.case)
        pin = replace(installed(result.package, result.version or "", ""), package=result.package)
        # Of a version that cannot be ordered, no release is known to be later.
        release = Release((result,), ranges.release_version(result) or _BEYOND_ALL)
        if release.affected:
            yield Finding(pin, bug, "affected", "", [release], result)
        else:
            yield Finding(pin, bug, "clear" if release.clear else "not tested")


def left_out(findings: Sequence[Finding], bugs: Mapping[str, Sequence[Bug]]) -> list[Finding]:
    """The other bugs of the same pins, by the record. They were not asked for, but bear on an upgrade."""
    asked = {(each.pin.package, each.bug.id) for each in findings}
    pins = {each.pin.package: each.pin for each in findings}
    return [
        look_up(pin, bug) for name, pin in pins.items() for bug in bugs[name] if (name, bug.id) not in asked
    ]


def bugs_by_package(results: Sequence[Result], cases: Mapping[str, CaseFile]) -> dict[str, list[Bug]]:
    known = ranges.versions_by_package(results)
    groups = ranges.by_case(results)
    for each in cases.values():
        for case in each.on_each_package():
            groups.setdefault((case.package, case.id), [])
    bugs = defaultdict(list)
    for (package, case_id), group in sorted(groups.items()):
        releases = ranges.releases(group, known[package])
        file = case_file(cases, package, case_id)
        is_open = ranges.is_open(group, known[package], is_intended(file))
        bugs[package].append(Bug(case_id, file, releases, is_open))
    return dict(bugs)


def _partners(cases: Mapping[str, CaseFile]) -> set[str]:
    return {
        canonicalize_name(Requirement(text).name) for file in cases.values() for text in file.case.only_with
    }


def _may_meet(pin: Pin, needed: SpecifierSet) -> bool:
    if pin.unreleased:
        return pin.near is None or needed.contains(pin.near, prereleases=True)
    samples = _samples([needed, *(option for rule in pin.rules for option in rule)])
    return any(pin.allows(each) and needed.contains(each, prereleases=True) for each in samples)


def _samples(specifiers: Iterable[SpecifierSet]) -> list[Version]:
    """One version of each stretch into which the specifiers' bounds cut all versions."""
    named = filter(
        None, (parse_version(clause.version.removesuffix(".*")) for each in specifiers for clause in each)
    )
    bounds = [Version("0"), *named]
    return [*bounds, *(Version(f"{bound.base_version}.0.0.0.1") for bound in bounds)]


def _look_up_source(pin: Pin, bug: Bug) -> Finding:
    """Without a version, it is taken for the default branch."""
    versions = _around(bug, pin.near) if pin.near else [_BEYOND_ALL]
    return _by_neighbours(pin, bug, versions, pin.unreleased)


def _around(bug: Bug, claimed: Version) -> list[Version]:
    """Other code than a release may claim the next one's version, as DeepSpeed's main does."""
    return [*[release.version for release in bug.releases if release.version < claimed][-1:], claimed]


def _look_up_version(pin: Pin, bug: Bug, version: Version) -> Finding:
    run = {release.version: release for release in bug.releases if release.results}
    release = run.get(version) or run.get(Version(version.public))
    if release is None:
        return _by_neighbours(pin, bug, [version], f"{version} was never run")
    if release.version not in (version, release_of(version)):
        reason = f"+{version.local} may be other code than {release.version}"
        return _by_neighbours(pin, bug, _around(bug, release.version), reason)
    result, affected = release.results[0], [release] if release.verdict == "affected" else []
    if release.inferred:
        reason = f"{release.verdict.replace('-', ' ')} by inference from its neighbours, not run"
        return Finding(pin, bug, "may be affected" if affected else "not tested", reason, affected, result)
    if release.verdict == "inconclusive":
        reason = f"inconclusive: {one_line(result.detail, 200)}"
        return replace(_by_neighbours(pin, bug, [release.version], reason), result=result)
    return Finding(pin, bug, "affected" if affected else "clear", "", affected, result)


def _look_up_range(pin: Pin, bug: Bug) -> Finding:
    allowed = [release for release in bug.releases if pin.allows(release.version)]
    if affected := [release for release in allowed if release.verdict == "affected"]:
        run = _spans(bug, [release for release in affected if not release.inferred])
        inferred = _spans(bug, [release for release in affected if release.inferred])
        parts = [run and f"affected {run}", inferred and f"{inferred} (inferred to be affected, not run)"]
        return Finding(pin, bug, "may be affected", f"it allows {'; '.join(filter(None, parts))}", affected)
    if undecided := [release for release in allowed if not release.clear]:
        reason = f"it allows {_spans(bug, undecided)}, where no run decided"
        return _by_neighbours(pin, bug, [release.version for release in undecided], reason)
    if not allowed:
        samples = filter(pin.allows, _samples(option for rule in pin.rules for option in rule))
        return _by_neighbours(pin, bug, samples, "no release that it allows was run")
    return Finding(pin, bug, "clear where tested", f"run on {_spans(bug, allowed)}; any other is not tested")


def _by_neighbours(pin: Pin, bug: Bug, versions: Iterable[Version], why: str) -> Finding:
    """A version without a verdict may have the bug if the nearest with one, on either side, has."""
    decided = [release for release in bug.releases if release.verdict in ("affected", *ranges.CLEAR_VERDICTS)]
    nearest = []
    for version in versions:
        nearest += [release for release in decided if release.version <= version][-1:]
        nearest += [release for release in decided if release.version >= version][:1]
    if not (affected := [each for each in decided if each in nearest and each.verdict == "affected"]):
        return Finding(pin, bug, "not tested", why)
    seen = " and ".join(str(release.version) for release in affected[:2])
    reason = f"{why}, and the bug is in {seen}"
    return Finding(pin, bug, "may be affected", reason, affected, is_guess=True)


def _spans(bug: Bug, chosen: Sequence[Release]) -> str:
    """Such as "1.0 to 1.2, 1.4". A span never covers a release that was not chosen."""
    versions = {release.version for release in chosen}
    grouped = itertools.groupby(bug.releases, lambda release: release.version in versions)
    return ", ".join(ranges.span_text(list(members)) for inside, members in grouped if inside)
