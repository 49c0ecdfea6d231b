"""What a fresh result says that the recorded ones did not."""

from collections.abc import Iterable
from dataclasses import dataclass

from distrepro.results import ranges
from distrepro.results.model import Result

FAILING = ("regressed", "our fix broken", "newly inconclusive")


@dataclass(frozen=True)
class Change:
    kind: str  # one of FAILING, "newly fixed", "newly absent" or "newly decided"
    result: Result
    before: Result | None

    @property
    def fails(self) -> bool:
        return self.kind in FAILING


def changes_in(result: Result, recorded: Iterable[Result]) -> list[Change]:
    if result.obstacle.says_nothing_of_the_release:
        return []
    version = ranges.release_version(result)  # a commit has none, and counts as later than every release
    releases = ranges.releases_of(recorded, result.package, result.case)
    earlier = [release for release in releases if version is None or release.version <= version]
    last = earlier[-1].results[0] if earlier else None
    # A release that could not be decided must not hide a regression, nor excuse a later failure.
    decided = next((r.results[0] for r in reversed(earlier) if r.verdict != "inconclusive"), None)
    if result.verdict == "inconclusive":
        known = bool(earlier) and earlier[-1].version == version and last is not decided
        return [] if known else [Change("newly inconclusive", result, decided)]
    kinds = [_turn(decided, result)]
    held = decided is not None and (decided.verdict, decided.fix) == ("affected", "holds")
    if result.fix == "broken" or (held and (result.verdict, result.fix) == ("affected", "none")):
        kinds.append("our fix broken")
    return [Change(kind, result, decided) for kind in kinds if kind]


def _turn(before: Result | None, now: Result) -> str:
    if before is None:
        return "newly decided"
    if before.verdict == now.verdict:
        return ""
    if now.verdict == "affected":
        return "regressed"
    if now.verdict == "absent":
        return "newly absent"
    return "newly fixed" if before.verdict == "affected" else "newly decided"
