"""An audit's findings for a terminal: what to do, and with `-v` every bug and every package."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich.text import Text

from distrepro.audit.findings import STATUSES, Audit, Finding
from distrepro.audit.pins.model import Pin
from distrepro.audit.ranking import ranked
from distrepro.audit.signs import Signs
from distrepro.grouping import grouped
from distrepro.reports.advice import advice, bug_lines, named
from distrepro.reports.terminal import print_lines, styled
from distrepro.text import count, one_line

MOST_NAMED = 6  # of the packages without cases, unless all are asked for

_WIDTH = 110


@dataclass(frozen=True)
class _Row:
    """One bug of one package, however many pins the package has."""

    finding: Finding  # the worst pin's, with the affected releases of all
    by_pin: Sequence[Finding]


def print_audit(audit: Audit, verbose: bool = False) -> None:
    rows = _rows(audit.findings)
    findings = [row.finding for row in rows]
    lines = [Text(f"Not audited: {one_line(reason, 600)}", "yellow") for reason in audit.unread]
    lines += advice(findings, audit.signs, hint="" if verbose else "-v lists them", left_out=audit.left_out)
    if verbose:
        blocks = [*_bug_blocks(audit, rows), *_package_blocks(audit, findings)]
        lines += [line for block in blocks if block for line in (*block, Text())]
    else:
        lines += map(Text, _brief(audit, findings))
    print_lines([*lines, *map(Text, _summary(audit, findings, verbose))])


def _rows(findings: Sequence[Finding]) -> list[_Row]:
    rows = []
    for group in grouped(findings, lambda each: (each.pin.package, each.bug.id, each.counts)).values():
        worst = min(group, key=lambda finding: STATUSES.index(finding.status))
        affected = {release.version: release for finding in group for release in finding.affected}
        joined = replace(worst, affected=[affected[version] for version in sorted(affected)])
        rows.append(_Row(joined, group))
    return rows


def _set_aside(audit: Audit, findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    """The bugs that do not count, by the reason."""
    files = one_line(" and ".join(str(each.path) for each in audit.configurations), 1000)

    def reason(finding: Finding) -> str:
        if finding.ignored_by:
            return f"Ignored by {one_line(finding.ignored_by, 1000)}"
        return "Intended by upstream" if finding.bug.is_intended else f"Ruled out by {files}"

    return grouped((each for each in findings if each.needs_action and not each.counts), reason)


def _brief(audit: Audit, findings: Sequence[Finding]) -> Iterator[str]:
    for reason, group in _set_aside(audit, findings).items():
        ids = ", ".join(dict.fromkeys(one_line(each.bug.id) for each in group))
        yield f"{reason}: {count(len(group), 'bug') if reason.startswith('Ruled') else ids}"
    if untested := [each for each in findings if each.status == "not tested" and each.counts]:
        first = untested[0]
        example = f"{one_line(first.bug.id)} on {_written(first.pin)}: {one_line(first.reason, 200)}"
        yield f"Not tested: {count(len(untested), 'case')}, such as {example}"


def _bug_blocks(audit: Audit, rows: Sequence[_Row]) -> Iterator[list[Text]]:
    counted = [row.finding for row in rows if row.finding.needs_action and row.finding.counts]
    order = [each for part in ranked(counted, audit.signs) for each in part]
    full = []
    for finding, line in zip(order, bug_lines(order), strict=True):
        facts = _facts(next(row for row in rows if row.finding is finding), audit.signs)
        full += [line, *(Text(f"    {name:<10}  {one_line(text, 1000)}") for name, text in facts if text)]
    yield full
    for reason, group in _set_aside(audit, [row.finding for row in rows]).items():
        yield [Text(f"{reason}:", "bold"), *map(_aside, group)]


def _aside(finding: Finding) -> Text:
    kind = f" ({finding.bug.kind})" if finding.bug.kind else ""
    is_ruled_out = finding.relevance and not finding.relevance.can_trigger
    why = f"; {one_line(finding.relevance.reason, 1000)}" if finding.relevance and is_ruled_out else ""
    return Text("  ") + named(finding) + kind + why


def _facts(row: _Row, signs: Signs) -> Iterator[tuple[str, str]]:
    finding, file = row.finding, row.finding.bug.file
    reasons = {_written(each.pin): each.reason for each in row.by_pin if each.needs_action}
    yield "pinned", ", ".join(reasons)
    yield from (("why", f"{pin}: {why}" if len(reasons) > 1 else why) for pin, why in reasons.items() if why)
    if file:
        found, missing = signs.weigh(file.case)
        yield "trigger", file.case.when
        yield "settings", finding.relevance.reason if finding.relevance else ""
        yield "signs", "; ".join(found)
        yield "no sign of", "; ".join(missing) if signs.has_source else ""
        yield "harm", file.case.harm
    else:
        yield "seen", finding.affected[-1].results[0].detail
    yield "upstream", upgrade_advice(finding)
    yield "our patch", _patch(finding)
    if file:
        yield "workaround", file.case.workaround and f"{file.case.workaround} ({_workaround_run(finding)})"
        yield "report", file.case.link or file.report_note


def upgrade_advice(finding: Finding) -> str:
    newest = finding.bug.releases[-1].version
    if finding.bug.is_intended:
        return "it calls this intended"
    if not (release := finding.upgrade):
        if finding.bug.is_open:
            return f"open as of {newest}"
        return f"no later release is known to be clear; results reach {newest}"
    gone = " (it no longer has the component)" if release.verdict == "absent" else ""
    again = f"; affected again in {finding.comes_back.version}" if finding.comes_back else ""
    return f"{release.version} is the lowest later release that is clear{gone}{again}"


def _patch(finding: Finding) -> str:
    if broken := ", ".join(str(release.version) for release in finding.affected if release.fix == "broken"):
        return f"it is broken on {broken}"
    if not finding.fix_line:
        return f"none is bundled. {finding.bug.file.case.no_patch if finding.bug.file else ''}".strip(". ")
    return finding.fix_line + ("" if finding.runs.fix == "holds" else " # not proven on what you pin")


def _workaround_run(finding: Finding) -> str:
    def where(outcome: str) -> list[str]:
        return [
            str(release.version)
            for release in (() if finding.is_guess else finding.affected)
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


def _package_blocks(audit: Audit, findings: Sequence[Finding]) -> Iterator[list[Text]]:
    for package, own in grouped(findings, lambda finding: finding.pin.package).items():
        pins = dict.fromkeys(each.pin for each in audit.findings if each.pin.package == package)
        lines = [*map(_heading, pins), Text(f"  {_totals(own)}")]
        quiet = sorted(
            (each for each in own if not each.needs_action), key=lambda each: STATUSES.index(each.status)
        )
        for (status, reason), group in grouped(quiet, lambda each: (each.status, each.reason)).items():
            lines.append(Text.assemble("  ", styled(status), ": " + one_line(reason, 600) if reason else ":"))
            lines += map(Text, _wrapped("", [finding.bug.id for finding in group], "      "))
        yield lines


def _totals(findings: Sequence[Finding]) -> str:
    def label(finding: Finding) -> str:
        if finding.counts or not finding.needs_action:
            return finding.status
        return "ignored" if finding.ignored_by else "intended" if finding.bug.is_intended else "ruled out"

    totals = Counter(map(label, findings))
    order = (*STATUSES[:2], "ruled out", "ignored", "intended", *STATUSES[2:])
    return ", ".join(f"{totals[name]} {name}" for name in order if totals[name])


def _summary(audit: Audit, findings: Sequence[Finding], verbose: bool) -> Iterator[str]:
    without = [name for name in audit.packages_read if name not in audit.packages_covered]
    if without and verbose:
        yield from _wrapped("No cases, so nothing is known of: ", without)
    elif without:
        more = f" and {len(without) - MOST_NAMED} more" if without[MOST_NAMED:] else ""
        yield f"No cases, so nothing is known of: {one_line(', '.join(without[:MOST_NAMED]))}{more}"
    read, with_cases = count(len(audit.packages_read), "package"), len(audit.packages_read) - len(without)
    if not with_cases:
        covered = one_line(", ".join(audit.packages_covered), 1000)
        yield f"{read} read, none with cases. The cases cover {covered}."
        return
    yield f"{read} read, {with_cases} with cases: {_totals(findings) or 'no case has those features'}"
    yield '"Clear" means clear of the known cases. `distrepro check` runs them on what you have installed.'


def _wrapped(opening: str, names: Sequence[str], indent: str = "") -> list[str]:
    return textwrap.wrap(
        opening + ", ".join(map(one_line, names)),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
