"""What a fresh result says that the recorded ones did not."""

from __future__ import annotations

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
    if result.obstacle in ("world-size", "no-gpu"):
        return []
    own = (other for other in recorded if (other.package, other.case) == (result.package, result.case))
    earlier = _up_to(result, ranges.releases(own))
    last = earlier[-1].results[0] if earlier else None
    # A release that could not be decided must not hide a regression, nor excuse a later failure.
    decided = next((r.results[0] for r in reversed(earlier) if r.verdict != "inconclusive"), None)
    if result.verdict == "inconclusive":
        known = (
            bool(earlier) and earlier[-1].version == ranges.release_version(result) and last is not decided
        )
        return [] if known else [Change("newly inconclusive", result, decided)]
    kinds = [_turn(decided, result)]
    unproven = result.verdict == "affected" and result.fix == "none" and decided is not None
    if result.fix == "broken" or (
        unproven and decided and decided.verdict == "affected" and decided.fix == "holds"
    ):
        kinds.append("our fix broken")
    return [Change(kind, result, decided) for kind in kinds if kind]


def _up_to(result: Result, releases: list[ranges.Release]) -> list[ranges.Release]:
    """A commit counts as later than every release."""
    version = ranges.release_version(result)
    return [release for release in releases if version is None or release.version <= version]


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
