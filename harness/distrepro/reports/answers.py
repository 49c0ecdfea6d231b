"""What `audit` says of each release, worked out ahead for the page, whose script only looks it up."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from distrepro.audit.findings import STATUSES, Bug, Finding, Status, bugs_by_package, look_up
from distrepro.audit.pins.model import ON_INDEX, Pin
from distrepro.audit.ranking import upgrade_for
from distrepro.cases.model import CaseFile
from distrepro.errors import UserError
from distrepro.reports.advice import upgrade_line
from distrepro.reports.audit import upgrade_advice
from distrepro.reports.grid import Grid
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.text import one_line, printable
from distrepro.versions import HARDWARE_WORDS

MAX_RELEASES = 1000  # of one package: each look-up reads them all
_PROOFS = {"holds": "holds", "broken": "broken on this release", "none": "not proven on this release"}


@dataclass(frozen=True)
class _Told:
    """A finding in words. Most are the same for many releases, and are stored once."""

    status: Status
    reason: str
    facts: tuple[tuple[str, str], ...]  # none where there is nothing to act on


def answers(
    results: Sequence[Result], cases: Mapping[str, CaseFile], grids: Sequence[Grid]
) -> dict[str, Any]:
    known = ranges.versions_by_package(results)
    if any(len(versions) > MAX_RELEASES for versions in known.values()):
        raise UserError(f"the page would pass the limit of {MAX_RELEASES} releases of a package")
    # An audit always has the recorded results. These may end earlier, which only the grids allow for.
    still_open = {(grid.package, row.id) for grid in grids for row in grid.rows if row.is_open}
    packages = [
        _package(name, [replace(bug, is_open=(name, bug.id) in still_open) for bug in bugs], known[name])
        for name, bugs in bugs_by_package(results, cases).items()
    ]
    return {"packages": packages, "otherNames": ON_INDEX, "hardwareWords": sorted(HARDWARE_WORDS)}


def _package(name: str, bugs: Sequence[Bug], versions: Iterable[Version]) -> dict[str, Any]:
    bugs = sorted(bugs, key=lambda bug: not (bug.file and bug.file.case.kind == "silent"))
    told: dict[_Told, int] = {}

    def answer(version: Version) -> dict[str, Any]:
        pin = Pin(name, f"=={version}", "", rules=((SpecifierSet(f"=={version}"),),))
        findings = [look_up(pin, bug) for bug in bugs]
        worst_first = sorted(enumerate(findings), key=lambda item: STATUSES.index(item[1].status))
        upgrade = upgrade_for([each for each in findings if each.needs_action and each.counts], findings)
        counts = Counter(finding.status for _, finding in worst_first)
        return {
            "version": str(version),
            "status": next(iter(counts)),
            "totals": ", ".join(f"{number} {status}" for status, number in counts.items()),
            "upgrade": upgrade_line(upgrade) if upgrade else "",
            "findings": [(bug, told.setdefault(_tell(finding), len(told))) for bug, finding in worst_first],
        }

    return {
        "name": printable(name),
        "bugs": [_bug(bug) for bug in bugs],
        "releases": [answer(version) for version in sorted(versions)],
        "findings": [asdict(each) for each in told],
    }


def _bug(bug: Bug) -> dict[str, object]:
    case = bug.file.case if bug.file else None
    described = {"kind": case.kind, "title": one_line(case.title)} if case else {}
    return {"id": printable(bug.id), "isOpen": bug.is_open, **described}


def _tell(finding: Finding) -> _Told:
    if not finding.needs_action:
        return _Told(finding.status, finding.reason, ())
    has_patch = finding.fix_line or finding.runs.fix == "broken"
    facts = {
        "Why": finding.reason,
        "Upstream": upgrade_advice(finding),
        "Our patch": _PROOFS[finding.runs.fix] if has_patch else "none is bundled",
        "Workaround": _workaround(finding),
    }
    return _Told(finding.status, "", tuple((label, text) for label, text in facts.items() if text))


def _workaround(finding: Finding) -> str:
    if not (finding.bug.file and finding.bug.file.case.workaround):
        return ""
    if finding.runs.workaround == "broken":
        return _PROOFS["broken"]
    return f"{one_line(finding.bug.file.case.workaround, 1000)} ({_PROOFS[finding.runs.workaround]})"
