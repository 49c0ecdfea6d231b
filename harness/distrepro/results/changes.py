"""What a fresh result says that the recorded ones did not."""

from collections.abc import Iterable
from dataclasses import dataclass

from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.setups import backend_of, most_alike

FAILING = ("regressed", "our fix broken", "our workaround broken", "newly inconclusive")


@dataclass(frozen=True)
class Change:
    kind: str  # one of FAILING, "newly fixed", "newly absent" or "newly decided"
    result: Result
    before: Result | None

    @property
    def fails(self) -> bool:
        return self.kind in FAILING

    @property
    def evidence(self) -> str:
        result = self.result
        remedies = {"our fix broken": result.fix_detail, "our workaround broken": result.workaround_detail}
        return remedies.get(self.kind, result.detail)


def changes_in(result: Result, recorded: Iterable[Result]) -> list[Change]:
    """Like is held against like: of a release's results, those whose set-up is nearest to this one's."""
    if result.obstacle.says_nothing_of_the_release:
        return []
    version = ranges.release_version(result)  # a commit has none, and counts as later than every release
    releases = ranges.releases(r for r in recorded if (r.package, r.case) == (result.package, result.case))
    earlier = [release for release in releases if version is None or release.version <= version]
    # A release that could not be decided must not hide a regression, nor excuse a later failure.
    decided = [[each for each in release.results if each.verdict != "inconclusive"] for release in earlier]
    alike = most_alike(next(filter(None, reversed(decided)), []), result)
    before = next((each for each in alike if each.verdict == result.verdict), alike[0] if alike else None)
    if result.verdict == "inconclusive":
        same = most_alike(earlier[-1].results, result) if earlier and earlier[-1].version == version else []
        known = any(each.verdict == "inconclusive" for each in same)
        return [] if known else [Change("newly inconclusive", result, before)]
    kinds = [_turn(before, result)]
    held = before is not None and (before.verdict, before.fix) == ("affected", "holds")
    if result.fix == "broken" or (held and (result.verdict, result.fix) == ("affected", "none")):
        kinds.append("our fix broken")
    if result.workaround == "broken":
        kinds.append("our workaround broken")
    return [Change(kind, result, before) for kind in kinds if kind]


def _turn(before: Result | None, now: Result) -> str:
    if before is None:
        return "newly decided"
    if before.verdict == now.verdict:
        return ""
    if now.verdict == "affected":
        return "regressed"
    if now.verdict == "absent":
        return "newly absent"
    # A pass on another backend does not show that the bug has gone.
    is_fixed = before.verdict == "affected" and backend_of(before) == backend_of(now)
    return "newly fixed" if is_fixed else "newly decided"
