"""The parts of the nightly run, and the jobs that each comes to."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from distrepro import frameworks
from distrepro.cases.model import CaseFile
from distrepro.environments.builder import Environments
from distrepro.environments.targets import Target
from distrepro.errors import UserError, suggestion
from distrepro.frameworks.records import PACKAGES
from distrepro.matrix.jobs import Job, jobs_for
from distrepro.matrix.releases import targets_of
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.text import redacted

NEW_RELEASES, FULL_MATRIX = "releases", "recorded"


def parse_sources(overrides: Iterable[str], packages: Iterable[str]) -> dict[str, str]:
    """Each `NAME=LOCATION` over the usual sources. `packages` are those that have a case."""
    sources = {each.name: each.repository for each in PACKAGES if each.repository}
    sources |= {each.name: each.nightly_index for each in PACKAGES if each.nightly_index}
    known = {*sources, *packages}
    for override in overrides:
        name, _, location = override.partition("=")
        if not location:
            raise UserError(
                f"--source takes NAME=LOCATION, such as accelerate=../fork@main, not {redacted(override)!r}"
            )
        if canonicalize_name(name) not in known:
            raise UserError(f"--source: no case is about {redacted(name)!r}.{suggestion(name, known)}")
        sources[canonicalize_name(name)] = location
    return sources


def chosen_parts(asked: Sequence[str], sources: Mapping[str, str]) -> list[str]:
    known = [*sources, NEW_RELEASES, FULL_MATRIX]
    parts = list(dict.fromkeys(str(canonicalize_name(part)) for part in asked))
    for part in parts:
        if part not in known:
            raise UserError(
                f"unknown part {part!r}.{suggestion(part, known)} The parts are {', '.join(known)}; "
                "--source adds a package of your own."
            )
    return parts or known[:-1]


class Planner:
    def __init__(
        self, environments: Environments, cases: Sequence[CaseFile], recorded: Sequence[Result]
    ) -> None:
        self._environments, self._cases = environments, cases
        self._targets = functools.cache(targets_of)  # cases and hunts must run on the same commit
        self._recorded = ranges.by_case(recorded)

    def jobs(self, part: str, sources: Mapping[str, str]) -> list[Job]:
        if frameworks.package(part).nightly_index:
            return self._nightly_build(part, sources[part])
        if part == NEW_RELEASES:
            return _on_releases((case, new) for case in self._cases for new in self._unrecorded(case))
        if part == FULL_MATRIX:
            return _on_releases((case, r.version) for case in self._cases for r in self._releases(case))
        cases = [case for case in self._cases if case.package == part]
        return jobs_for((self.newest(part, sources)[0], case, ()) for case in cases)

    def newest(self, package: str, sources: Mapping[str, str]) -> tuple[Target, tuple[str, ...]]:
        """The package's main or its nightly build, and the indexes that it needs beside the user's own."""
        source = sources[package]
        if frameworks.package(package).nightly_index:
            return Target(package, str(self._newest_at(source, package))), (source,)
        return self._targets(self._environments, package, (), source)[0], ()

    def _nightly_build(self, framework: str, index: str) -> list[Job]:
        """Each case on the newest release that decided it, so that the framework is all that differs."""
        if not (cases := [case for case in self._cases if case.case.framework == framework]):
            return []
        names = [framework, *frameworks.package(framework).built_with]
        newest = {name: self._newest_at(index, name) for name in names}
        runs = []
        for case in cases:
            version = newest.get(case.package) or self._newest_decided(case)
            pins = [f"{name}=={build}" for name, build in newest.items() if name != case.package]
            runs.append((Target(case.package, str(version)), case, pins))
        return jobs_for(runs, [index])

    def _newest_at(self, index: str, name: str) -> Version:
        listed = self._environments.index.listed_at(name, f"{index.rstrip('/')}/{name}/")
        if not (versions := [release.version for release in listed if not release.yanked]):
            raise UserError(f"{redacted(index)} has no build of {name}")
        return max(versions)

    def _newest_decided(self, case: CaseFile) -> Version:
        decided = [each.version for each in self._releases(case) if each.affected or each.clear]
        return (decided or self._published(case.package))[-1]

    def _unrecorded(self, case: CaseFile) -> list[Version]:
        """From the case's oldest recorded release on; of a case with none, the newest release."""
        published = self._published(case.package)
        if not (recorded := [release.version for release in self._releases(case)]):
            return published[-1:]
        return [version for version in published if version > recorded[0] and version not in recorded]

    def _releases(self, case: CaseFile) -> list[ranges.Release]:
        return ranges.releases(self._recorded.get((case.package, case.id), ()))

    def _published(self, package: str) -> list[Version]:
        return [Version(version) for version in self._environments.index.select(package, SpecifierSet())]


def _on_releases(pairs: Iterable[tuple[CaseFile, Version]]) -> list[Job]:
    ordered = sorted(pairs, key=lambda pair: (pair[0].package, pair[1]))
    return jobs_for((Target(case.package, str(version)), case, ()) for case, version in ordered)
