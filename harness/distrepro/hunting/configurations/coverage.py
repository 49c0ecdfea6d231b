"""What the hunts' examples show to have become of each setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from distrepro.configurations.model import Setting
from distrepro.hunting.configurations.plans import Open, Plan, Unused, Use, fitted
from distrepro.hunting.example import Value
from distrepro.hunting.report import HuntReport, value_text

State = Literal["exercised", "changed", "unexercised"]


@dataclass(frozen=True)
class Coverage:
    setting: Setting
    state: State
    detail: str = ""  # the change, or the reason


def coverage_of(plan: Plan, reports: Sequence[HuntReport]) -> list[Coverage]:
    return [
        Coverage(setting, "unexercised", use.reason)
        if isinstance(use, Unused)
        else _judged(setting, use, reports)
        for setting, use in plan.uses.items()
    ]


def _judged(setting: Setting, use: Use, reports: Sequence[HuntReport]) -> Coverage:
    """By the first of its hunts that ran. On several releases, it must have taken effect on each."""
    ran = [report for report in reports if report.hunt.name in use.hunts and report.findings.examples]
    if not ran:
        return Coverage(setting, "unexercised", f"the {use.hunts[0]} hunt did not run")
    values: list[Value] = []
    for report in (each for each in reports if each.hunt == ran[0].hunt):
        if reason := _obstacle(use, report):
            is_one_of_many = sum(each.hunt == report.hunt for each in reports) > 1
            return Coverage(
                setting, "unexercised", f"on {report.version}, {reason}" if is_one_of_many else reason
            )
        values += [value for value in _seen(use, report) if value not in values]
    if use.option and values != [use.value]:
        ran_as = f"ran as {', '.join(map(value_text, values))}"
        return Coverage(setting, "changed", f"{use.change}: {ran_as}" if use.change else ran_as)
    return Coverage(setting, "changed" if use.change else "exercised", use.change)


def _obstacle(use: Use, report: HuntReport) -> str:
    if not report.findings.exercised:
        return "no example got as far as its checks"
    if use.option and fitted(use.value, report.space.options[use.option]) is Open.NOT_OFFERED:
        return "the hunt cannot run it on this release, and ran without it"
    if use.option and not _seen(use, report):
        return "it took effect in no example, as when it is for another stage or precision"
    return ""


def _seen(use: Use, report: HuntReport) -> list[Value]:
    values = report.space.values_of(use.option) if use.option else []
    return [value for value in values if (use.option, value) in report.findings.exercised]
