"""What to do about some bugs: the worst few, what cures them, and the rest folded by feature."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from distrepro.audit.findings import Finding
from distrepro.audit.ranking import Upgrade, ranked, upgrade_for
from distrepro.audit.signs import Signs
from distrepro.grouping import grouped
from distrepro.reports.terminal import styled
from distrepro.text import count, one_line

_NAMED_IN_A_FOLD = 2
_MOST_FOLDS = 8  # so that the whole answer fits a screen


def advice(
    findings: Sequence[Finding], signs: Signs, hint: str, left_out: Sequence[Finding] = ()
) -> list[Text]:
    """`findings` has one for each bug of each package, also for those that need no action.

    `hint` says where to find the rest. Without one they are left to the caller.
    `left_out` are not listed, and only bear on the upgrades.
    """
    first, rest = ranked([each for each in findings if each.needs_action and each.counts], signs)
    if not first:
        return []
    lines = [Text(_heading(first, rest, signs), "bold"), *(Text("  ") + line for line in bug_lines(first))]
    cures = _cures(first, [*findings, *left_out])
    lines += [Text("What to do:", "bold"), *(Text(f"  {line}") for line in cures)]
    if rest and hint:
        lines += [Text(), Text(f"{len(rest)} more, by feature ({hint}):", "bold"), *_folded(rest)]
    return [*lines, Text()]


def bug_lines(findings: Sequence[Finding]) -> Iterator[Text]:
    cells = [(each.status, each.bug.kind, _upstream(each)) for each in findings]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for finding, words in zip(findings, cells, strict=True):
        padded = [styled(w) + " " * (width - len(w)) for w, width in zip(words, widths, strict=True) if width]
        yield Text("  ").join([*padded, named(finding)])


def named(finding: Finding) -> Text:
    title = f": {one_line(finding.bug.file.case.title)}" if finding.bug.file else ""
    return Text.assemble((one_line(finding.bug.id), "bold"), title)


def upgrade_line(upgrade: Upgrade) -> str:
    brought = ", ".join(f"{one_line(each.bug.id)} ({each.bug.kind or 'unknown'})" for each in upgrade.brings)
    cures = count(len(upgrade.cures), "bug")
    line = f"Upgrade {one_line(upgrade.package)} to {upgrade.version}, which cures {cures}"
    return f"{line} and brings {brought}." if brought else f"{line}."


def _heading(first: Sequence[Finding], rest: Sequence[Finding], signs: Signs) -> str:
    if signs.has_source and all(
        not each.bug.file or not signs.weigh(each.bug.file.case)[1] for each in first
    ):
        return "Known bugs that this project shows signs of meeting, the worst first:"
    if signs.has_source:
        return "This project shows no clear sign of meeting a known bug. These are the likeliest:"
    return "The known bugs that are likeliest to harm you:" if rest else "Known bugs, the worst first:"


def _cures(first: Sequence[Finding], findings: Sequence[Finding]) -> Iterator[str]:
    by_package, cured = grouped(findings, lambda each: each.pin.package), []
    for package, wanted in grouped(first, lambda each: each.pin.package).items():
        if upgrade := upgrade_for(wanted, by_package[package]):
            cured += [each for each in wanted if each in upgrade.cures]
            yield upgrade_line(upgrade)
    left = [each for each in first if each not in cured]
    if patched := {each.bug.id: each for each in left if each.fix_line}:
        yield "At the top of your script, on every rank: import distrepro_fixes"
        for case_id, finding in patched.items():
            doubt = "" if finding.runs.fix == "holds" else "  # not proven on your release"
            yield f'  distrepro_fixes.apply("{case_id}"){doubt}'
    for finding in (each for each in left if not each.fix_line):
        workaround = (
            finding.bug.file and finding.runs.workaround != "broken" and finding.bug.file.case.workaround
        )
        yield f"For {one_line(finding.bug.id)}: {one_line(workaround or 'no cure is known.', 400)}"
    if instead := dict.fromkeys(each.bug.id for each in cured if each.fix_line):
        yield f"If you cannot upgrade, distrepro_fixes.apply(ID) patches {', '.join(instead)}."


def _folded(findings: Sequence[Finding]) -> Iterator[Text]:
    """A bug is under the first of its features. The smallest groups may share a line."""

    def feature(finding: Finding) -> str:
        return next(iter(finding.bug.file.case.features if finding.bug.file else ()), "other")

    groups = grouped(findings, feature)
    if len(groups) > _MOST_FOLDS:
        kept = sorted(groups, key=lambda name: -len(groups[name]))[: _MOST_FOLDS - 1]
        groups = grouped(findings, lambda finding: feature(finding) if feature(finding) in kept else "other")
    for name, group in groups.items():
        kinds = Counter(each.bug.kind or "unknown" for each in group)
        ids = [one_line(each.bug.id) for each in group[:_NAMED_IN_A_FOLD]]
        more = ", ..." if len(group) > len(ids) else ""
        totals = ", ".join(f"{number} {kind}" for kind, number in kinds.items())
        yield Text(f"  {name:<{max(map(len, groups))}}  {totals}: {', '.join(ids)}{more}")


def _upstream(finding: Finding) -> str:
    """It says "fixed by" where the release before the clear one is undecided, as the ranges do."""
    if finding.bug.is_intended:
        return "intended"
    if not (release := finding.upgrade):
        return "open" if finding.bug.is_open else "no known fix"
    if release.verdict == "absent":
        return f"gone in {release.version}"
    before = finding.bug.releases[finding.bug.releases.index(release) - 1]
    return f"fixed {'in' if before.affected else 'by'} {release.version}"
