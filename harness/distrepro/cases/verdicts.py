"""From what the steps did to a verdict. Pure functions: whatever is not proven is inconclusive."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrepro.cases.tasks import ImportFailed
from distrepro.installation.runner import TaskRun
from distrepro.ranks.supervisor.diagnosis import Cause, full_text
from distrepro.results.model import Verdict

NOT_OFFERED = "not offered: "
_NO_FILES = re.compile(r"many open files|Errno 24\b")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    detail: str
    evidence: str = ""
    import_failed: bool = False  # so other dependencies might decide it


@dataclass(frozen=True)
class Symptom:
    pattern: re.Pattern[str]
    may_hang: bool

    def shown_in(self, causes: Sequence[Cause]) -> Cause | None:
        return next(filter(self._is_shown_by, causes), None)

    def _is_shown_by(self, cause: Cause) -> bool:
        kinds = ("failed", "died", "race", *(("hang", "mismatch") if self.may_hang else ()))
        eligible = cause.kind in kinds and cause.phase != "start" and not cause.is_import_error
        # Too few descriptors can end a step in any way. That is the machine's fault, unless it is the bug.
        is_starved = _NO_FILES.search(cause.facts) and not _NO_FILES.search(self.pattern.pattern)
        return eligible and not is_starved and bool(self.pattern.search(cause.facts))


def judge_control(control: TaskRun) -> Judgement | None:
    """None when the trigger is worth running."""
    if control.causes:
        return _undecided("the control failed", control)
    return None if control.passed else Judgement("absent", f"{NOT_OFFERED}{control.not_offered}")


def judge_triggers(runs: Sequence[TaskRun], symptom: Symptom) -> Judgement:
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
        return _undecided(f"{disagree}the trigger failed without the symptom", others[0])
    return Judgement("not-affected", "the control and the trigger pass")


def _undecided(what: str, run: TaskRun) -> Judgement:
    failed_imports = [note.summary for note in run.notes if isinstance(note, ImportFailed)]
    reason = f"an import failed: {failed_imports[0]}" if failed_imports else run.reason
    return Judgement("inconclusive", f"{what}: {reason}", run.evidence, bool(failed_imports))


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
    names_variant = not alike and chosen.verdict != "not-affected"
    detail = f"{chosen.detail} [{label(variant)}]" if names_variant else chosen.detail
    plain = alike and not chosen.evidence
    return replace(chosen, detail=detail, evidence="" if plain else f"{chosen.evidence}\n\n{listing}".strip())


def label(variant: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in variant.items())
