"""Runs one case's steps on one installation, each on fresh ranks."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrepro.cases.model import CaseFile
from distrepro.cases.script import compile_symptom
from distrepro.cases.verdicts import Finding, Step, Symptom, combine, judge_control, judge_triggers, label
from distrepro.ranks.limits import DEFAULT_TIMEOUT
from distrepro.ranks.supervisor.supervision import Outcome, Rules, run_job, run_with_restarts
from distrepro.ranks.supervisor.world import Crew
from distrepro.results.model import FixOutcome

Variant = Mapping[str, Any]

_SLOWEST_TRIGGER = 5  # times the control's time: a busy machine must not look like a hang
_WAIT_FOR_SYMPTOM = 2.0  # after one rank has failed in another way


def run_step(start_crew: Callable[[], Crew], job: dict[str, Any], rules: Rules) -> Step:
    def attempt(restarts: int) -> Outcome:
        crew = start_crew()
        try:
            return run_job(crew, {**job, "folder": folder, "restarts": restarts}, rules)
        finally:
            crew.close()

    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="distrepro-", ignore_cleanup_errors=True) as folder:
        outcome = run_with_restarts(attempt)
    withdrawal = outcome.record.ranks[0].withdrawal
    not_offered = withdrawal["reason"] if withdrawal and not outcome.causes else None
    return Step(outcome.causes, not_offered, time.monotonic() - began)


def symptom_rules(symptom: Symptom, timeout: float) -> Rules:
    return Rules(
        timeout,
        on_mismatch="fail" if symptom.may_hang else "explain",
        grace=_WAIT_FOR_SYMPTOM,
        is_enough=lambda causes: symptom.shown_in(causes) is not None,
    )


@dataclass(frozen=True)
class Trial:
    file: CaseFile
    start_crew: Callable[[], Crew]
    timeout: float | None
    repeat: int

    def on_upstream(self) -> tuple[Finding, list[Variant]]:
        """The verdict, and the variants that were decided, on which a fix can be judged."""
        case = self.file.case
        symptom = Symptom(compile_symptom(case.symptom), may_hang=case.kind == "hang")
        controls: dict[str, Step] = {}
        findings: list[tuple[Variant, Finding]] = []
        for variant in self.file.variants():
            used = repr([variant[name] for name in variant if name in self.file.control_arguments])
            if used not in controls:
                controls[used] = self._run("control", variant, None, self._rules_to_pass())
            finding = judge_control(controls[used])
            if finding is None:
                timeout = max(self.timeout or case.timeout, _SLOWEST_TRIGGER * controls[used].seconds)
                rules = symptom_rules(symptom, timeout)
                runs = [self._run("trigger", variant, None, rules) for _ in range(self.repeat)]
                finding = judge_triggers(runs, symptom)
            findings.append((variant, finding))
        decided = [
            variant for variant, finding in findings if finding.verdict in ("affected", "not-affected")
        ]
        return combine(findings), decided

    def with_fix(self, fix: str, variants: Sequence[Variant]) -> tuple[FixOutcome, str]:
        for variant in variants:
            for _ in range(self.repeat):
                run = self._run("trigger", variant, fix, self._rules_to_pass())
                if run.causes and run.causes[0].kind == "lost":
                    return "none", f"it could not be run: {run.headline}"
                if not run.passed:
                    where = f" [{label(variant)}]" if variant else ""
                    return (
                        "broken",
                        f"{run.headline}{where}\n\n{run.evidence.partition(chr(10))[2].strip()}".strip(),
                    )
        return "holds", ""

    def _rules_to_pass(self) -> Rules:
        """A hang case's short limit is for its trigger on upstream alone."""
        case = self.file.case
        timeout = max(self.timeout or case.timeout, DEFAULT_TIMEOUT / 2 if case.kind == "hang" else 0)
        rules = Rules(timeout, "explain", is_enough=lambda causes: True)
        return replace(rules, on_mismatch="fail") if case.kind == "hang" else rules

    def _run(self, step: str, variant: Variant, fix: str | None, rules: Rules) -> Step:
        job = {
            "case": self.file.id,
            "package": self.file.package,
            "path": str(self.file.path.absolute()),
            "component": self.file.case.component,
            "step": step,
            "variant": variant,
            "fix": fix,
            "fix_module": self.file.fix_module,
        }
        return run_step(self.start_crew, job, rules)
