"""What `hunt --config` says of a configuration."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from distrepro.configurations.model import Configuration
from distrepro.grouping import grouped
from distrepro.hunting.configurations.coverage import Coverage, State, coverage_of
from distrepro.hunting.configurations.plans import Plan
from distrepro.hunting.report import HuntReport
from distrepro.hunting.runner import BACKEND
from distrepro.reports.hunts import Found, bug_with_remedy, candidate_lines, candidates_of, summary_lines
from distrepro.reports.terminal import print_lines
from distrepro.text import count, one_line

_HEADINGS: dict[State, tuple[str, str]] = {
    "exercised": ("exercised", "green"),
    "changed": ("exercised with a change", "green"),
    "unexercised": ("not exercised", "yellow"),
}
_WHERE = f"with a tiny model on CPU with {BACKEND}"
_USE_VET = "To check your own model and loop, run `distrepro vet` on your training script."
_WIDTH = 1000


def print_answer(configuration: Configuration, plan: Plan, reports: Sequence[HuntReport]) -> None:
    found = candidates_of(reports)
    faults = candidate_lines([(report, each) for report, each in found if not report.excuse(each)])
    apart = _apart([(report, each) for report, each in found if report.excuse(each)])
    print_lines([*faults, Text(_USE_VET), Text(), *apart, *summary_lines(reports)])
    coverage = coverage_of(plan, reports)
    files = " and ".join(str(path) for path in (configuration.path, configuration.nested) if path)
    lines = [Text(), Text(one_line(f"The settings of {files}", _WIDTH), "bold")]
    for state, (heading, style) in _HEADINGS.items():
        if settings := [each for each in coverage if each.state == state]:
            lines += [Text(f"{heading}:", style), *map(Text, _listed(settings))]
    has_trained = any(report.findings.examples for report in reports if report.hunt.name in plan.hunts[:1])
    closing = [plan.remark if has_trained else "", *map(_refusal, reports), _verdict(plan, reports, coverage)]
    print_lines([*lines, Text(), *(Text(one_line(line, _WIDTH)) for line in closing if line)])


def _apart(found: Sequence[Found]) -> list[Text]:
    """A line for each, with its condition. A new one also has its command."""
    lines = []
    for report, each in found:
        known = [f"{bug.id}: {bug_with_remedy(bug, each)}" for bug in each.known]
        what = " ".join(known) or f"{each.detail}: {report.command(each.failure.options)}"
        lines.append(Text(f"  {each.failure.kind:<6}  {report.excuse(each)}: {one_line(what, 2 * _WIDTH)}"))
    return [Text("These failures do not count against the file:", "bold"), *lines, Text()] if lines else []


def _listed(found: Sequence[Coverage]) -> Iterator[str]:
    """A setting a line. Those that were not exercised stand under their reason."""
    if found[0].state != "unexercised":
        for each in found:
            yield f"    {_named(each)} ({each.detail})" if each.detail else f"    {_named(each)}"
        return
    for reason, group in grouped(found, lambda each: each.detail).items():
        yield f"    {one_line(reason)}"
        yield from (f"        {_named(each)}" for each in group)


def _named(coverage: Coverage) -> str:
    name, shown = one_line(coverage.setting.name), one_line(coverage.setting.shown, 60)
    return f"{name} = {shown}" if shown else name


def _refusal(report: HuntReport) -> str:
    """Why no example got through, in the framework's words where it gave any."""
    firsts = report.findings.first_of_kind
    if report.findings.exercised or report.candidates:
        return ""
    if refused := firsts.get("refused"):
        return f"{report.title} refused this configuration: {refused.detail}"
    if lacking := firsts.get("needs a GPU"):
        return f"{report.title} needs a GPU for this configuration: {lacking.detail}"
    if skipped := firsts.get("skipped"):
        return f"{report.title} cannot run this configuration: {skipped.cause}"
    return ""


def _verdict(plan: Plan, reports: Sequence[HuntReport], coverage: Sequence[Coverage]) -> str:
    candidates = sum(len(report.faults) for report in reports)
    passed = sum(report.findings.deciding["passed"] for report in reports)
    if plan.untried:
        ran = f" The hunt ran {_WHERE}." if passed or candidates else ""
        return f"This configuration was not tested: {plan.untried}.{ran}"
    if not passed and not candidates:
        return f"Nothing is known of this configuration: no ordinary example passed {_WHERE}."
    examples, found = count(passed, "ordinary example"), count(candidates, "fault")
    if candidates:
        first = f"This configuration may not train correctly: ordinary training shows {found} {_WHERE}."
    elif doubts := _doubts(plan, reports):
        first = f"The answer is incomplete: {examples} passed {_WHERE}, but {', and '.join(doubts)}."
    else:
        first = f"No fault was found in {examples} {_WHERE}."
    missed = sum(each.state == "unexercised" for each in coverage)
    return f"{first} That says nothing of the {count(missed, 'setting')} not exercised." if missed else first


def _doubts(plan: Plan, reports: Sequence[HuntReport]) -> list[str]:
    counts = {
        "failed and were not seen to fail again": sum(
            each.findings.deciding["unconfirmed"] for each in reports
        ),
        "did not end": sum(each.findings.unfinished_count for each in reports),
        "did not fit this release": sum(each.findings.deciding["unfit"] for each in reports),
    }
    started = {report.hunt.name for report in reports}
    return [
        *(f"{number} {words}" for words, number in counts.items() if number),
        *(f"{report.title} decided nothing" for report in reports if not report.decided),
        *(f"the {name} hunt did not run" for name in plan.hunts if name not in started),
    ]
