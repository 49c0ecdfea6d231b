"""An audit's findings for a terminal: first the bugs, the worst first, and then each package."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from rich.text import Text

from distrepro.audit.findings import STATUSES, Audit, Finding
from distrepro.audit.pins.model import Pin
from distrepro.grouping import grouped
from distrepro.reports.terminal import print_lines, styled
from distrepro.text import count, one_line

MOST_NAMED = 50  # of the packages without cases, unless all are asked for

_KINDS = ("silent", "", "hang", "crash")  # a bug of unknown kind may be silent
_WIDTH = 100


@dataclass(frozen=True)
class _Row:
    """One bug of one package, however many pins the package has."""

    finding: Finding  # the worst pin's, with the affected releases of all
    by_pin: Sequence[Finding]
    names_pins: bool  # the id alone would not say which of the pins is meant

    @property
    def kind(self) -> str:
        return self.finding.bug.file.case.kind if self.finding.bug.file else ""

    @property
    def title(self) -> str:
        return self.finding.bug.file.case.title if self.finding.bug.file else ""

    @property
    def is_configured(self) -> bool:
        return bool(self.finding.relevance and self.finding.relevance.reason)


def print_audit(audit: Audit, verbose: bool = False) -> None:
    rows = _rows(audit.findings)
    bugs = sorted(
        (row for row in rows if row.finding.needs_action),
        key=lambda row: (_KINDS.index(row.kind), STATUSES.index(row.finding.status)),
    )
    blocks = [list(block) for block in _bug_blocks(audit, bugs, verbose)]
    for package, own in grouped(rows, lambda row: row.finding.pin.package).items():
        pins = dict.fromkeys(each.pin for each in audit.findings if each.pin.package == package)
        blocks.append([*map(_heading, pins), *_package_lines([row.finding for row in own], verbose)])
    lines = [line for block in blocks if block for line in (*block, Text())]
    print_lines([*lines, *map(Text, _summary(audit, rows, verbose))])


def _rows(findings: Sequence[Finding]) -> list[_Row]:
    pins_by_id = grouped(findings, lambda finding: finding.bug.id)
    rows = []
    for group in grouped(findings, lambda each: (each.pin.package, each.bug.id, each.counts)).values():
        worst = min(group, key=lambda finding: STATUSES.index(finding.status))
        affected = {release.version: release for finding in group for release in finding.affected}
        joined = replace(worst, affected=[affected[version] for version in sorted(affected)])
        names_pins = sum(each.status == worst.status for each in group) < len(pins_by_id[worst.bug.id])
        rows.append(_Row(joined, group, names_pins))
    return rows


def _bug_blocks(audit: Audit, bugs: Sequence[_Row], verbose: bool) -> Iterator[Iterable[Text]]:
    counted = [row for row in bugs if row.finding.counts]
    ignored = [row for row in bugs if row.finding.ignored_by]
    ruled_out = [row for row in bugs if not row.finding.counts and not row.finding.ignored_by]
    files = one_line(" or ".join(str(each.path) for each in audit.configurations), 1000)
    if files:
        configured = [row for row in counted if row.is_configured]
        others = [row for row in counted if not row.is_configured]
        yield _block(f"{files} can trigger these:", _listed(configured, in_full=True))
        yield _block(f"{files} says nothing of these, so they count too:", _listed(others, verbose))
    else:
        yield _listed(counted, verbose)
    reasons = [_aside(row, row.finding.relevance.reason) for row in ruled_out if row.finding.relevance]
    yield _block(f"{files} cannot trigger these:", reasons)
    yield _block("Ignored:", [_aside(row, f"by {row.finding.ignored_by}") for row in ignored])


def _block(heading: str, lines: Iterable[Text]) -> list[Text]:
    indented = [Text("  ") + line for line in lines]
    return [Text(heading, "bold"), *indented] if indented else []


def _listed(rows: Sequence[_Row], in_full: bool) -> Iterator[Text]:
    cells = [(row.finding.status, row.kind, _upstream(row.finding)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row, words in zip(rows, cells, strict=True):
        padded = [styled(w) + " " * (width - len(w)) for w, width in zip(words, widths, strict=True) if width]
        yield Text("  ").join([*padded, _named(row)])
        if in_full:
            yield from (Text(f"    {name:<10}  {one_line(text, 1000)}") for name, text in _facts(row) if text)


def _aside(row: _Row, reason: str) -> Text:
    kind = f" ({row.kind})" if row.kind else ""
    return _named(row) + f"{kind}; {one_line(reason, 1000)}"


def _named(row: _Row) -> Text:
    pins = dict.fromkeys(_written(each.pin) for each in row.by_pin if each.status == row.finding.status)
    return Text.assemble(
        (one_line(row.finding.bug.id), "bold"),
        f": {one_line(row.title)}" if row.title else "",
        f" [{one_line(', '.join(pins))}]" if row.names_pins else "",
    )


def _facts(row: _Row) -> Iterator[tuple[str, str]]:
    finding, file = row.finding, row.finding.bug.file
    reasons = {_written(each.pin): each.reason for each in row.by_pin if each.needs_action}
    yield from (("why", f"{pin}: {why}" if len(reasons) > 1 else why) for pin, why in reasons.items() if why)
    if file:
        yield "trigger", file.case.when
        yield "settings", finding.relevance.reason if finding.relevance else ""
        yield "harm", file.case.harm
    else:
        yield "seen", finding.affected[-1].results[0].detail
    yield "upstream", upgrade_advice(finding)
    yield "our patch", _patch(finding)
    if file:
        yield "workaround", file.case.workaround and f"{file.case.workaround} ({_workaround_run(finding)})"
        yield "report", file.case.link or file.report_note


def _upstream(finding: Finding) -> str:
    """It says "fixed by" where the release before the clear one is undecided, as the ranges do."""
    if not (release := finding.upgrade):
        return "open" if finding.bug.is_open else "no known fix"
    if release.verdict == "absent":
        return f"gone in {release.version}"
    before = finding.bug.releases[finding.bug.releases.index(release) - 1]
    return f"fixed {'in' if before.affected else 'by'} {release.version}"


def upgrade_advice(finding: Finding) -> str:
    newest = finding.bug.releases[-1].version
    if not (release := finding.upgrade):
        if finding.bug.is_open:
            return f"open as of {newest}"
        return f"no later release is known to be clear; results reach {newest}"
    gone = " (it no longer has the component)" if release.verdict == "absent" else ""
    again = f"; affected again in {finding.comes_back.version}" if finding.comes_back else ""
    return f"{release.version} is the lowest later release that is clear{gone}{again}"


def _patch(finding: Finding) -> str:
    if finding.runs.fix == "broken":
        broken = ", ".join(str(release.version) for release in finding.affected if release.fix == "broken")
        return f"it is broken on {broken}"
    if not finding.fix_line:
        return "none is bundled"
    return finding.fix_line + ("" if finding.runs.fix == "holds" else " # not proven on what you pin")


def _workaround_run(finding: Finding) -> str:
    def where(outcome: str) -> list[str]:
        return [
            str(release.version)
            for release in finding.affected
            if any(result.workaround == outcome and not result.inferred for result in release.results)
        ]

    if broken := where("broken"):
        return f"it was run, and failed on {', '.join(broken)}"
    held = where("holds")
    if finding.runs.workaround == "holds":
        return f"it was run, and holds on {held[0] if len(held) == 1 else count(len(held), 'release')}"
    return "not run on all that you pin" if held else "not run on what you pin"


def _written(pin: Pin) -> str:
    return one_line(pin.package + pin.text)


def _heading(pin: Pin) -> Text:
    place = "; ".join(filter(None, [pin.where, pin.condition]))
    return Text.assemble((_written(pin), "bold"), f"  ({one_line(place, 1000)})")


def _package_lines(findings: Sequence[Finding], verbose: bool) -> Iterator[Text]:
    yield Text(f"  {_totals(findings)}")
    quiet = sorted((each for each in findings if not each.needs_action), key=lambda each: each.status)
    groups = grouped(quiet, lambda finding: (finding.status, finding.reason))
    untested = [reason for status, reason in groups if status == "not tested"]
    if verbose:
        for (status, reason), group in sorted(groups.items(), key=lambda item: STATUSES.index(item[0][0])):
            yield Text.assemble("  ", styled(status), ": " + one_line(reason, 600) if reason else ":")
            yield from map(Text, _wrapped("", [finding.bug.id for finding in group], "      "))
    elif untested:
        cases = count(len(groups["not tested", untested[0]]), "case")
        others = "; -v gives the others' reasons" if len(untested) > 1 else ""
        yield Text.assemble("  ", styled("not tested"), f": {one_line(untested[0], 600)} ({cases}){others}")
    if advice := common_upgrade(findings):
        yield Text(f"  {advice}")


def common_upgrade(findings: Sequence[Finding]) -> str:
    """The lowest release that is clear of every bug that an upgrade can cure, where there are several."""
    counted = [finding for finding in findings if finding.counts]
    curable = [(finding, finding.upgrade.version) for finding in counted if finding.upgrade]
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
        finding
        for finding in counted
        if any(release.affected and release.version == target for release in finding.bug.releases)
    ]
    added = [one_line(finding.bug.id) for finding in left if not finding.needs_action]
    kept = len(left) - len(added)
    parts = [f"keeps {kept}"] if kept else []
    parts += [f"also has {', '.join(added)}"] if added else []
    return f"{target} is clear of {len(curable)} of these" + (f"; it {' and '.join(parts)}" if parts else "")


def _totals(findings: Sequence[Finding]) -> str:
    def label(finding: Finding) -> str:
        if finding.counts or not finding.needs_action:
            return finding.status
        return "ignored" if finding.ignored_by else "cannot be triggered"

    totals = Counter(map(label, findings))
    order = (*STATUSES[:2], "cannot be triggered", "ignored", *STATUSES[2:])
    return ", ".join(f"{totals[name]} {name}" for name in order if totals[name])


def _summary(audit: Audit, rows: Sequence[_Row], verbose: bool) -> Iterator[str]:
    findings = [row.finding for row in rows]
    with_cases = {finding.pin.package for finding in findings}
    if without := [name for name in audit.packages_read if name not in with_cases]:
        named = without if verbose else without[:MOST_NAMED]
        more = [f"and {len(without) - len(named)} more (-v names them)"] if named != without else []
        yield from _wrapped("No cases, so nothing is known of: ", [*named, *more])
    read = f"{count(len(audit.packages_read), 'package')} read"
    if not findings:
        yield f"{read}, none with cases. The cases cover {one_line(', '.join(audit.packages_covered), 1000)}."
        return
    yield f"{read}, {len(with_cases)} with cases: {_totals(findings)}"
    yield '"Clear" means clear of the known cases, not free of bugs.'
    if any(finding.status == "not tested" for finding in findings):
        yield "Not tested is not clear: `distrepro check` runs the cases on what you have installed."
    if not verbose and any(r.finding.needs_action and r.finding.counts and not r.is_configured for r in rows):
        yield "-v adds each bug's trigger, harm, workaround and our patch. `distrepro show ID` describes one."


def _wrapped(opening: str, names: Sequence[str], indent: str = "") -> list[str]:
    return textwrap.wrap(
        opening + ", ".join(map(one_line, names)),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
