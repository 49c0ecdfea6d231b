"""Which bugs come first, and which release to move to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import Version

from distrepro.audit.findings import STATUSES, Finding
from distrepro.audit.signs import Signs

MOST_LISTED = 10

_KINDS = ("silent", "", "hang", "crash")  # a bug of unknown kind may be silent


@dataclass(frozen=True)
class Upgrade:
    package: str
    version: Version
    cures: Sequence[Finding]
    brings: Sequence[Finding]


def ranked(findings: Sequence[Finding], signs: Signs) -> tuple[list[Finding], list[Finding]]:
    """The bugs to act on first, and the rest. Each list has the worst first."""
    order = sorted(findings, key=lambda finding: _rank(finding, signs))
    likely = [finding for finding in order if not _missing(finding, signs)]
    # Without source, the lack of a sign says little.
    first = (likely if signs.has_source and likely else order)[:MOST_LISTED]
    return first, order[len(first) :]


def _missing(finding: Finding, signs: Signs) -> list[str]:
    missing = signs.weigh(finding.bug.file.case)[1] if finding.bug.file else []
    if finding.result or finding.pin.exact or finding.pin.unreleased:
        return missing
    # An installer takes the newest release of a range.
    newest = next((each for each in reversed(finding.bug.releases) if finding.pin.allows(each.version)), None)
    return [*missing, "an old release"] if newest and newest.clear else missing


def _rank(finding: Finding, signs: Signs) -> tuple[int, ...]:
    case, missing = finding.bug.file and finding.bug.file.case, _missing(finding, signs)
    return (
        bool(missing),
        any(need.startswith("unusual") for need in missing),
        _KINDS.index(finding.bug.kind),
        bool(case and "metrics" in case.features),  # the model itself is trained rightly
        -signs.configured_for(case) if case else 0,
        len(missing),
        STATUSES.index(finding.status),
    )


def upgrade_for(wanted: Sequence[Finding], findings: Sequence[Finding]) -> Upgrade | None:
    """The lowest release that cures the most of `wanted`, and brings no silent bug that a later one cures.

    `findings` are all those of the package, one for each bug.
    """
    counted = [finding for finding in findings if finding.counts]
    may_be_new = (each for each in counted if each.status != "affected" and each.bug.kind in ("silent", ""))
    premature = {version for finding in may_be_new for version in _mended_later(finding)}
    cured = Counter(version for finding in wanted for version in _cured_in(finding))
    if not cured:
        return None
    best = min(cured, key=lambda version: (version in premature, -cured[version], version))
    cures = [finding for finding in counted if best in _cured_in(finding)]
    brings = [finding for finding in counted if not finding.needs_action and best in _affected(finding)]
    return Upgrade(wanted[0].pin.package, best, cures, brings)


def _cured_in(finding: Finding) -> list[Version]:
    lowest = finding.upgrade
    return [
        each.version
        for each in finding.bug.releases
        if lowest and each.clear and each.version >= lowest.version
    ]


def _affected(finding: Finding) -> list[Version]:
    return [each.version for each in finding.bug.releases if each.verdict == "affected"]


def _mended_later(finding: Finding) -> list[Version]:
    newest_clear = max((each.version for each in finding.bug.releases if each.clear), default=Version("0"))
    return [version for version in _affected(finding) if version < newest_clear]
