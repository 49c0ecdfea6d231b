"""Runs one case's steps on one installation, each on fresh ranks."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrepro.cases import verdicts
from distrepro.cases.fair_clock import FairClock
from distrepro.cases.inputs import Inputs
from distrepro.cases.model import CaseFile
from distrepro.cases.origins import OtherCode, Places
from distrepro.cases.rank_program import ImportFailed, RunScript, RunStep
from distrepro.cases.script import compile_symptom
from distrepro.cases.verdicts import Judgement, StepRun, Symptom
from distrepro.frameworks import WorldConfig
from distrepro.grouping import grouped
from distrepro.ranks.limits import DEFAULT_TIMEOUT
from distrepro.ranks.supervisor.rank_handle import LocalHandle
from distrepro.ranks.supervisor.supervision import Outcome, Rules, run_with_restarts, supervise
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker.messages import Note, Task
from distrepro.results.model import FixOutcome

Variant = Mapping[str, Any]
StartWorld = Callable[[WorldConfig], World]

_SLOWEST_TRIGGER = 5  # times the control's time: a busy machine must not look like a hang
_WAIT_FOR_SYMPTOM = 2.0  # after one rank has failed in another way


class RanOtherCode(Exception):
    """Whatever the step did, it says nothing of the version that was asked for."""


def run_step(start_world: StartWorld, config: WorldConfig, task: Task, rules: Rules) -> StepRun:
    def attempt(restarts: int, world_size: int) -> Outcome:
        world = start_world(replace(config, world_size=world_size, launch=restarts))
        try:
            world.send(replace(task, folder=folder, restarts=restarts))
            outcome = supervise(world, rules, clock=FairClock(lambda: _pids_of(world)))
        finally:
            world.close()
        notes.extend(note for rank in outcome.transcript.ranks for note in rank.notes)
        for note in notes:
            if isinstance(note, OtherCode):
                raise RanOtherCode(note.reason)
        return outcome

    notes: list[Note] = []
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="distrepro-", ignore_cleanup_errors=True) as folder:
        outcome = run_with_restarts(attempt, config.world_size)
    withdrawal = outcome.transcript.ranks[0].withdrawal
    not_offered = withdrawal.reason if withdrawal and not outcome.causes else None
    failed_import = next((note.summary for note in notes if isinstance(note, ImportFailed)), "")
    return StepRun(outcome.causes, not_offered, time.monotonic() - began, failed_import, notes)


def run_gathering(
    inputs: Inputs | None,
    start_world: StartWorld,
    config: WorldConfig,
    task: RunStep | RunScript,
    rules: Rules,
) -> StepRun:
    """As `run_step`. The files that the ranks read are added to `inputs`, where there are any."""
    if inputs is None:
        return run_step(start_world, config, task, rules)
    run = run_step(start_world, config, replace(task, known_inputs=inputs.known_otherwise), rules)
    inputs.add(run.notes)
    return run


def _pids_of(world: World) -> list[int]:
    return [handle.pid for handle in world.handles if isinstance(handle, LocalHandle) and handle.pid]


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
    start_world: StartWorld  # its ranks have done the case's imports
    start_bare_world: StartWorld  # its ranks have imported only the package, as `apply` would in a script
    config: WorldConfig
    timeout: float | None
    repeat: int
    places: Places
    inputs: Inputs | None = None  # gathers the files that the steps read

    def on_upstream(self) -> list[tuple[Variant, Judgement]]:
        case = self.file.case
        symptom = Symptom(compile_symptom(case.symptom), may_hang=case.kind == "hang")
        controls: dict[str, StepRun] = {}
        judgements: list[tuple[Variant, Judgement]] = []
        for variant in self.file.variants():
            used = self._seen_by_control(variant)
            if used not in controls:
                controls[used] = self._run("control", variant, None, self._rules_to_pass())
            judgement = verdicts.judge_control(controls[used])
            if judgement is None:
                timeout = max(self.timeout or case.timeout, _SLOWEST_TRIGGER * controls[used].seconds)
                rules = symptom_rules(symptom, timeout)
                runs = [self._run("trigger", variant, None, rules) for _ in range(self.repeat)]
                judgement = verdicts.judge_triggers(runs, symptom)
            judgements.append((variant, judgement))
        return judgements

    def with_fix(self, fix: str, variants: Sequence[Variant]) -> tuple[FixOutcome, str]:
        """The fix must mend the trigger, and leave what the control does working."""
        triggers = [("trigger", variant) for variant in variants for _ in range(self.repeat)]
        controls = [("control", alike[0]) for alike in grouped(variants, self._seen_by_control).values()]
        return self._must_pass(triggers + controls, fix)

    def with_workaround(self, variants: Sequence[Variant]) -> tuple[FixOutcome, str]:
        return self._must_pass([("workaround", each) for each in variants for _ in range(self.repeat)], None)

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

    def _seen_by_control(self, variant: Variant) -> str:
        return repr([variant[name] for name in variant if name in self.file.control_arguments])

    def _rules_to_pass(self) -> Rules:
        """A hang case's short limit is for its trigger on upstream alone."""
        case = self.file.case
        timeout = max(self.timeout or case.timeout, DEFAULT_TIMEOUT / 2 if case.kind == "hang" else 0)
        return Rules(timeout, "fail" if case.kind == "hang" else "explain", is_enough=lambda causes: True)

    def _run(self, step: str, variant: Variant, fix: str | None, rules: Rules) -> StepRun:
        file, path = self.file, str(self.file.path.absolute())
        task = RunStep(
            file.id, file.package, path, file.case.component, step, variant, fix, file.fix_module, self.places
        )
        start_world = self.start_bare_world if fix == "bundled" else self.start_world
        return run_gathering(self.inputs, start_world, self.config, task, rules)
