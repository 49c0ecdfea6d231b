"""An audit's findings for a terminal."""

import itertools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from rich.text import Text

from distrepro.audit.findings import Audit, Finding, Status
from distrepro.audit.pins.model import Pin
from distrepro.reports.terminal import print_lines, styled
from distrepro.text import count, one_line


def print_audit(audit: Audit) -> None:
    lines = []
    for pin, findings in itertools.groupby(audit.findings, lambda finding: finding.pin):
        lines += [_heading(pin), *_pin_lines(list(findings)), Text()]
    print_lines([*lines, *map(Text, _summary(audit))])


def _heading(pin: Pin) -> Text:
    place = "; ".join(filter(None, [pin.where, pin.condition]))
    return Text.assemble((one_line(pin.package + pin.text), "bold"), f"  ({one_line(place, 1000)})")


def _pin_lines(findings: Sequence[Finding]) -> Iterator[Text]:
    quiet = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: get_args(Status).index(finding.status)):
        if finding.needs_action:
            yield from _finding_lines(finding)
        else:
            quiet[finding.status, finding.reason].append(one_line(finding.bug.id))
    for (status, reason), names in quiet.items():
        yield Text.assemble("  ", styled(status), ": " + one_line(reason, 600) if reason else ":")
        wrapped = textwrap.wrap(", ".join(names), 100, break_long_words=False, break_on_hyphens=False)
        yield from (Text(f"      {line}") for line in wrapped)
    if advice := _one_upgrade(findings):
        yield Text(f"  {advice}")


def _finding_lines(finding: Finding) -> Iterator[Text]:
    case = finding.bug.file.case if finding.bug.file else None
    title = f" ({case.kind}) {one_line(case.title)}" if case else ""
    yield Text.assemble("  ", styled(finding.status), ": ", (one_line(finding.bug.id), "bold"), title)
    facts = {
        "why": finding.reason,
        "trigger": case.when if case else "",
        "harm": case.harm if case else "",
        "seen": "" if case else finding.affected[-1].results[0].detail,
        "upgrade": _upgrade(finding),
        "fix": _fix(finding),
        "report": case.link if case else "",
    }
    yield from (Text(f"      {name:<8} {one_line(text, 1000)}") for name, text in facts.items() if text)


def _upgrade(finding: Finding) -> str:
    if not (release := finding.upgrade):
        return f"no later release is known to be clear; results reach {finding.bug.releases[-1].version}"
    gone = " (it no longer has the component)" if release.verdict == "absent" else ""
    again = f"; affected again in {finding.comes_back.version}" if finding.comes_back else ""
    return f"{release.version} is the lowest later release that is clear{gone}{again}"


def _fix(finding: Finding) -> str:
    if finding.fix == "broken":
        broken = ", ".join(str(release.version) for release in finding.affected if release.fix == "broken")
        return f"the fix is broken on {broken}"
    if not finding.fix_line:
        return "none is bundled"
    return finding.fix_line + ("" if finding.fix == "holds" else " # not proven on what you pin")


def _one_upgrade(findings: Sequence[Finding]) -> str:
    """The lowest release that is clear of every bug that an upgrade can cure, where there are several."""
    curable = [(finding, finding.upgrade.version) for finding in findings if finding.upgrade]
    if len(curable) < 2:
        return ""
    clear = [
        {release.version for release in finding.bug.releases if release.clear and release.version >= lowest}
        for finding, lowest in curable
    ]
    if not (common := set.intersection(*clear)):
        return ""
    target = min(common)
    left = [
        one_line(finding.bug.id)
        for finding in findings
        if any(release.affected and release.version == target for release in finding.bug.releases)
    ]
    return f"{target} is clear of {len(curable)} of these" + (f"; it has {', '.join(left)}" if left else "")


def _summary(audit: Audit) -> Iterator[str]:
    read = f"{count(audit.packages_read, 'package')} read"
    if not audit.findings:
        covered = one_line(", ".join(audit.packages_covered))
        yield f"{read}, none with cases. The cases cover {covered}."
        return
    statuses = Counter(finding.status for finding in audit.findings)
    totals = ", ".join(f"{statuses[status]} {status}" for status in get_args(Status) if statuses[status])
    yield f"{read}, {len({finding.pin.package for finding in audit.findings})} with cases: {totals}"
    if statuses["not tested"]:
        yield "Not tested is not clear: `distrepro check` runs the cases on what you have installed."
