"""Runs one case's steps on one installation, each on fresh ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrepro.cases import verdicts
from distrepro.cases.model import CaseFile
from distrepro.cases.script import compile_symptom
from distrepro.cases.tasks import RunStep
from distrepro.cases.verdicts import Judgement, Symptom
from distrepro.grouping import grouped
from distrepro.installation.inputs import Inputs
from distrepro.installation.runner import Imported, Installation, TaskRun
from distrepro.ranks.limits import DEFAULT_TIMEOUT
from distrepro.ranks.options import RankOptions
from distrepro.ranks.supervisor.supervision import Rules
from distrepro.results.model import FixOutcome
from distrepro.world_config import WorldConfig

Variant = Mapping[str, Any]

_SLOWEST_TRIGGER = 5  # times the control's time: a busy machine must not look like a hang
_WAIT_FOR_SYMPTOM = 2.0  # after one rank has failed in another way


def symptom_rules(symptom: Symptom, timeout: float) -> Rules:
    return Rules(
        timeout,
        on_mismatch="fail" if symptom.may_hang else "explain",
        grace=_WAIT_FOR_SYMPTOM,
        is_enough=lambda causes: symptom.shown_in(causes) is not None,
    )


@dataclass(frozen=True)
class CaseSteps:
    file: CaseFile
    installation: Installation
    config: WorldConfig
    options: RankOptions
    inputs: Inputs | None = None  # gathers the files that the steps read

    def on_upstream(self) -> list[tuple[Variant, Judgement]]:
        case = self.file.case
        symptom = Symptom(compile_symptom(case.symptom), may_hang=case.kind == "hang")
        controls: dict[str, TaskRun] = {}
        judgements: list[tuple[Variant, Judgement]] = []
        for variant in self.file.variants():
            used = self._seen_by_control(variant)
            if used not in controls:
                controls[used] = self._run("control", variant, None, self._rules_to_pass())
            judgement = verdicts.judge_control(controls[used])
            if judgement is None:
                timeout = max(self.options.timeout or case.timeout, _SLOWEST_TRIGGER * controls[used].seconds)
                rules = symptom_rules(symptom, timeout)
                runs = [self._run("trigger", variant, None, rules) for _ in self._repeats()]
                judgement = verdicts.judge_triggers(runs, symptom)
            judgements.append((variant, judgement))
        return judgements

    def with_fix(self, fix: str, variants: Sequence[Variant]) -> tuple[FixOutcome, str]:
        """The fix must mend the trigger, and leave what the control does working."""
        triggers = [("trigger", variant) for variant in variants for _ in self._repeats()]
        controls = [("control", alike[0]) for alike in grouped(variants, self._seen_by_control).values()]
        return self._must_pass(triggers + controls, fix)

    def with_workaround(self, variants: Sequence[Variant]) -> tuple[FixOutcome, str]:
        return self._must_pass([("workaround", each) for each in variants for _ in self._repeats()], None)

    def _must_pass(self, steps: Sequence[tuple[str, Variant]], fix: str | None) -> tuple[FixOutcome, str]:
        for step, variant in steps:
            run = self._run(step, variant, fix, self._rules_to_pass())
            if run.causes and run.causes[0].kind == "lost":
                return "none", f"it could not be run: {run.headline}"
            if not run.passed:
                what = "the control failed: " if step == "control" else ""
                where = f" [{verdicts.label(variant)}]" if variant else ""
                rest = run.evidence.partition("\n")[2].strip()
                return "broken", f"{what}{run.headline}{where}\n\n{rest}".strip()
        return "holds", ""

    def _repeats(self) -> range:
        return range(self.options.repeat or self.file.case.repeat)

    def _seen_by_control(self, variant: Variant) -> str:
        return repr([variant[name] for name in variant if name in self.file.arguments["control"]])

    def _rules_to_pass(self) -> Rules:
        """A hang case's short limit is for its trigger on upstream alone."""
        case = self.file.case
        timeout = max(self.options.timeout or case.timeout, DEFAULT_TIMEOUT / 2 if case.kind == "hang" else 0)
        return Rules(timeout, "fail" if case.kind == "hang" else "explain", is_enough=lambda causes: True)

    def _run(self, step: str, variant: Variant, fix: str | None, rules: Rules) -> TaskRun:
        file, path = self.file, str(self.file.path.absolute())
        task = RunStep(file.id, path, file.case.component, step, variant, fix, file.fix_module)
        # A bundled fix is applied as at the top of a script, before the case's own imports.
        imported: Imported = "the package" if fix == "bundled" else "everything"
        config = replace(self.config, devices=file.case.devices, check_races=file.case.check_races)
        return self.installation.run(task, config, rules, imported, self.inputs)
