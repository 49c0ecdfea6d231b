"""Turns one case's results into ranges of releases, claiming no more than was run."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from packaging.version import Version

from distrepro.grouping import grouped
from distrepro.results.model import FixOutcome, Obstacle, Result
from distrepro.text import one_line
from distrepro.versions import parse_release

NOT_RUN = "not-run"
CLEAR_VERDICTS = ("not-affected", "absent")


@dataclass(frozen=True)
class Runs:
    """One case's results, over every world size and environment. Mostly they are of one version."""

    results: tuple[Result, ...]  # the deciding one first; none where the version was left out

    @property
    def verdict(self) -> str:
        return self.results[0].verdict if self.results else NOT_RUN

    @property
    def inferred(self) -> bool:
        return bool(self.results) and self.results[0].inferred

    @property
    def affected(self) -> bool:
        """A run showed the bug."""
        return self.verdict == "affected" and not self.inferred

    @property
    def clear(self) -> bool:
        """A run showed that the bug is not there."""
        return self.verdict in CLEAR_VERDICTS and not self.inferred

    @property
    def fix(self) -> FixOutcome:
        """The fix holds only if it held in every run that showed the bug."""
        run = [result for result in self.results if not result.inferred]
        if any(result.fix == "broken" for result in run):
            return "broken"
        if affected := [result for result in run if result.verdict == "affected"]:
            return "holds" if all(result.fix == "holds" for result in affected) else "none"
        return "holds" if any(result.fix == "holds" for result in run) else "none"

    @property
    def workaround(self) -> FixOutcome:
        """It is run only where the bug shows, and holds only if it held in every such run."""
        outcomes = {r.workaround for r in self.results if r.verdict == "affected" and not r.inferred}
        return "broken" if "broken" in outcomes else "holds" if outcomes == {"holds"} else "none"


@dataclass(frozen=True)
class Release(Runs):
    version: Version


def release_version(result: Result) -> Version | None:
    """None for a git commit, a package that is not installed, and a version that cannot be ordered."""
    return None if result.commit else parse_release(result.version)


def by_case(results: Iterable[Result]) -> dict[tuple[str, str], list[Result]]:
    """Results by package and case, sorted. A script's name is unique only within its package."""
    return dict(sorted(grouped(results, lambda result: (result.package, result.case)).items()))


def versions_by_package(results: Iterable[Result]) -> dict[str, set[Version]]:
    """The releases known to exist, since some case has a result for them."""
    known: dict[str, set[Version]] = defaultdict(set)
    for result in results:
        if version := release_version(result):
            known[result.package].add(version)
    return known


def deciding_first(results: Iterable[Result]) -> tuple[Result, ...]:
    """One version's results: a sighting of the bug outweighs all else, and a doubt outweighs a pass."""
    given = list(results)
    run_sizes = {r.world_size for r in given if not r.inferred and r.verdict != "inconclusive"}

    def weight(result: Result) -> tuple[bool, bool, int, bool]:
        skipped = result.verdict == "inconclusive" and result.obstacle.says_nothing_of_the_release
        overruled = result.inferred and result.world_size in run_sizes
        doubt = ("affected", "inconclusive", *CLEAR_VERDICTS).index(result.verdict)
        return skipped, overruled, doubt, result.inferred

    return tuple(sorted(given, key=weight))


def releases(results: Iterable[Result], published: Iterable[Version] = ()) -> list[Release]:
    """One case's releases, oldest first, with those of `published` that were left out between them."""
    groups = {version: group for version, group in grouped(results, release_version).items() if version}
    if groups:
        oldest, newest = min(groups), max(groups)
        for version in _final_releases(published):
            if oldest < version < newest:
                groups.setdefault(version, [])
    return [Release(deciding_first(groups[version]), version) for version in sorted(groups)]


def span_text(neighbours: Sequence[Release]) -> str:
    first, last = neighbours[0].version, neighbours[-1].version
    return str(first) if first == last else f"{first} to {last}"


def is_open(results: Iterable[Result], published: Iterable[Version] = (), intended: bool = False) -> bool:
    """A run showed the bug on the case's newest release, and `published` has no later one.

    What upstream has called `intended` is not open.
    """
    if intended or not (found := releases(results)):
        return False
    return found[-1].affected and all(each <= found[-1].version for each in _final_releases(published))


def describe(results: Iterable[Result], published: Iterable[Version] = (), intended: bool = False) -> str:
    """One case's history, such as "affected 0.14.4 to 0.19.5, fixed in 0.19.6".

    Where the releases just before the first good one are undecided, it is "fixed by" that one.
    "Fixed" is always upstream's doing: how our patch did is no part of the history.
    """
    given, listed = list(results), list(published)
    others = [result for result in given if release_version(result) is None]
    found = releases(given, listed)
    history = _history(found)
    if found and found[-1].verdict == "affected":
        state = f"open as of {found[-1].version}" if is_open(given, listed) else "later releases not run"
        history.append("upstream calls it intended" if intended else state)
    return "; ".join(filter(None, [", ".join(history), *_beside_releases(others)])) or "not run"


def _final_releases(published: Iterable[Version]) -> list[Version]:
    versions = filter(None, (parse_release(str(each)) for each in published))
    return [version for version in versions if not (version.is_prerelease or version.local)]


def _history(found: Sequence[Release]) -> list[str]:
    phrases = []
    state = "unseen"  # then "open" and "fixed", in turns
    previous: Release | None = None
    for verdict, members in itertools.groupby(found, lambda release: release.verdict):
        span = list(members)
        first = span[0]
        phrase = f"{verdict.replace('-', ' ')} {span_text(span)}"
        inferred = sum(release.inferred for release in span)
        aside = f"{inferred} inferred, not run"
        if verdict == "affected":
            phrase = f"affected again {span_text(span)}" if state == "fixed" else phrase
            state = "open"
        elif verdict == "not-affected" and state == "open":
            state = "fixed"
            if first.clear:
                phrase = f"fixed {'in' if previous and previous.affected else 'by'} {first.version}"
                aside = f"{inferred} later inferred, not run"
        phrases.append(f"{phrase} ({aside})" if inferred else phrase)
        previous = span[-1]
    return phrases


def _beside_releases(results: Iterable[Result]) -> list[str]:
    places = grouped(results, lambda result: (result.commit, "" if result.commit else result.version))
    commits, phrases = defaultdict(list), []
    for (commit, version), group in places.items():
        result = deciding_first(group)[0]
        label = result.verdict.replace("-", " ") + (" (inferred, not run)" if result.inferred else "")
        if commit:
            commits[label].append(one_line(commit[:10]))
        elif version:
            phrases.append(f"{label} on {one_line(version, 60)}")
        else:
            is_missing = result.obstacle is Obstacle.NOT_INSTALLED
            phrases.append("not installed" if is_missing else f"{label}, no version")
    for label, names in commits.items():
        where = f"commit {names[0]}" if len(names) == 1 else f"{len(names)} commits"
        phrases.append(f"{label} at {where}")
    return phrases
