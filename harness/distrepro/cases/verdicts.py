"""From what the steps did to a verdict. Pure functions: whatever is not proven is inconclusive."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distrepro.ranks.supervisor.diagnosis import Cause, full_text
from distrepro.results.model import Verdict


@dataclass(frozen=True)
class StepRun:
    """One run of a control or a trigger."""

    causes: Sequence[Cause] = ()
    not_offered: str | None = None
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.causes and self.not_offered is None

    @property
    def headline(self) -> str:
        return self.causes[0].headline if self.causes else f"it raised NotOffered: {self.not_offered}"

    @property
    def evidence(self) -> str:
        return full_text(list(self.causes)) if self.causes else ""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    detail: str
    evidence: str = ""


@dataclass(frozen=True)
class Symptom:
    pattern: re.Pattern[str]
    may_hang: bool

    def shown_in(self, causes: Sequence[Cause]) -> Cause | None:
        return next(filter(self._is_shown_by, causes), None)

    def _is_shown_by(self, cause: Cause) -> bool:
        kinds = ("failed", "died", "hang", "mismatch") if self.may_hang else ("failed", "died")
        eligible = cause.kind in kinds and cause.phase != "start" and not cause.is_import_error
        return eligible and bool(self.pattern.search(cause.facts))


def judge_control(control: StepRun) -> Judgement | None:
    """None when the trigger is worth running."""
    if control.causes:
        return Judgement("inconclusive", f"the control failed: {control.headline}", control.evidence)
    return None if control.passed else Judgement("absent", f"not offered: {control.not_offered}")


def judge_triggers(runs: Sequence[StepRun], symptom: Symptom) -> Judgement:
    """One run with the symptom proves the bug, however many pass."""
    showing = [(run, cause) for run in runs if (cause := symptom.shown_in(run.causes))]
    others = [run for run in runs if not run.passed]
    counted = len(showing or others)
    disagree = f"runs disagree, {counted} of {len(runs)} failed so: " if 0 < counted < len(runs) else ""
    if showing:
        run, cause = showing[0]
        ordered = [cause, *(other for other in run.causes if other is not cause)]
        return Judgement("affected", disagree + cause.headline, full_text(ordered))
    if others:
        detail = f"{disagree}the trigger failed without the symptom: {others[0].headline}"
        return Judgement("inconclusive", detail, others[0].evidence)
    return Judgement("not-affected", "the control and the trigger pass")


def combine(by_variant: Sequence[tuple[Mapping[str, Any], Judgement]]) -> Judgement:
    for verdict in ("affected", "inconclusive", "not-affected", "absent"):
        for variant, judgement in by_variant:
            if judgement.verdict == verdict:
                return judgement if len(by_variant) == 1 else _among(by_variant, variant, judgement)
    raise ValueError("a case has at least one variant")


def _among(
    by_variant: Sequence[tuple[Mapping[str, Any], Judgement]], variant: Mapping[str, Any], chosen: Judgement
) -> Judgement:
    listing = "\n".join(f"{label(each)}: {judgement.verdict}" for each, judgement in by_variant)
    alike = all(judgement.verdict == chosen.verdict for _, judgement in by_variant)
    detail = (
        chosen.detail if alike or chosen.verdict == "not-affected" else f"{chosen.detail} [{label(variant)}]"
    )
    plain = alike and not chosen.evidence
    return Judgement(chosen.verdict, detail, "" if plain else f"{chosen.evidence}\n\n{listing}".strip())


def label(variant: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in variant.items())
