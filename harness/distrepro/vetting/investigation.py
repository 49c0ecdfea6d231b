"""Runs the script once, and then lets each judge ask for the runs that would confirm its suspicions."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from distrepro.errors import UserError
from distrepro.ranks.limits import MAX_RANKS
from distrepro.vetting import judges, notes
from distrepro.vetting.failures import explain
from distrepro.vetting.findings import KINDS, Verdict, combined, not_checked
from distrepro.vetting.judges.known_bugs import KnownBug
from distrepro.vetting.plan import Plan
from distrepro.vetting.recording import Recording
from distrepro.vetting.runner import ScriptRunner, Settings, StartsOwnRanks
from distrepro.vetting.sandbox.confinement import confined
from distrepro.vetting.sandbox.views import Views
from distrepro.vetting.script import Script

_MOST_UNCUT_STEPS = 200


def vet(
    script: Script, settings: Settings, bugs: Sequence[KnownBug], sandbox: bool, note: Callable[[str], None]
) -> Verdict:
    def work(views: Views | None) -> Verdict:
        with ScriptRunner(settings, views, note) as runner:
            runner.start(script)
            return investigate(runner, script, bugs)

    if not sandbox:
        return work(None)
    named = [word.rpartition("=")[2] for word in script.arguments]
    written = [os.getcwd(), script.folder, os.path.expanduser("~/.cache"), tempfile.gettempdir(), *named]
    return confined(work, settings.network, written)


def investigate(runner: ScriptRunner, script: Script, bugs: Sequence[KnownBug]) -> Verdict:
    runs = _Runs(runner, script)
    first = runs.first(Plan(runner.settings.ranks))
    if first.has_group:
        judgements = judges.judge(first, runs, bugs)
    else:
        judgements = [*not_checked("the script made no group of all the ranks", *KINDS)]
    findings, checks = combined(judgements)
    failure = explain(first, runner.settings)
    # Here the judges' own reasons would blame the script's contents.
    if failure and first.has_group and not first.step_count:
        reason = "the script did not get as far as a step"
        checks = [replace(each, reason=reason) if each.reason else each for each in checks]
    changes = list(dict.fromkeys(each.text for each in first.of(notes.Changed)))
    if first.ending == "slow" and not failure:
        changes.append(
            f"The run was ended after {runner.settings.seconds:g} s. With --timeout or smaller batches, it "
            "would get further."
        )
    return Verdict(findings, checks, first.plan.ranks, first.step_count, changes, failure)


class _Runs:
    """Makes the runs, and keeps them for the judges to share."""

    def __init__(self, runner: ScriptRunner, script: Script) -> None:
        self._runner, self._script = runner, script
        self._made: list[Recording] = []

    def first(self, plan: Plan) -> Recording:
        is_started_once = self._script.starts_own_ranks
        try:
            found = self._run(
                plan, "running it once, to start its own ranks" if is_started_once else "running the script"
            )
        except StartsOwnRanks as own:
            if not 1 < own.ranks <= MAX_RANKS or (
                is_started_once and plan.ranks != self._runner.settings.ranks
            ):
                raise UserError(
                    f"the script starts its own ranks, for a group of {own.ranks}. Give it the arguments "
                    f"for 2 to {MAX_RANKS} ranks on one machine."
                ) from None
            self._script = replace(self._script, starts_own_ranks=True)
            return self.first(replace(plan, ranks=own.ranks))
        if found.ending == "crashed" and "SLURM_" in found.failure and not plan.as_slurm_task:
            self._runner.progress("it failed, perhaps because it expects Slurm")
            return self.first(replace(plan, as_slurm_task=True))
        if found.ending == "crashed" and (uncut := _without_cuts(found)):
            self._runner.progress("it failed, perhaps because we cut its passes short")
            return self.first(uncut)
        # What a script does before it starts its ranks may fail when it is done several times.
        if (
            found.ending == "crashed"
            and not found.of(notes.Joined)
            and not is_started_once
            and self._script.mentions_spawn()
        ):
            self._script = replace(self._script, starts_own_ranks=True)
            return once if (once := self.first(plan)).of(notes.Joined) else found
        return found

    def __call__(self, plan: Plan, purpose: str, anew: bool = False) -> Recording:
        made = [each for each in self._made if each.plan == plan]
        try:
            return made[-1] if made and not anew else self._run(plan, purpose)
        except StartsOwnRanks:  # it always starts the same number
            return Recording(plan, [[]] * plan.ranks, "crashed")

    def _run(self, plan: Plan, purpose: str) -> Recording:
        self._runner.progress(purpose)
        self._made.append(self._runner.run(self._script, plan))
        return self._made[-1]


def _without_cuts(crashed: Recording) -> Plan | None:
    """A plan must get past the place of the crash, or its success would hide the script's own error."""
    # The rank that fails first may end the others before they reach the cut.
    passes = max(crashed.passes, key=lambda own: sum(each.was_cut for each in own))
    cut = [each for each in passes if each.was_cut]
    epochs = [each.length or _MOST_UNCUT_STEPS for each in passes if each.trains]
    plan = replace(crashed.plan, epoch_steps=0, eval_batches=0)
    if any(each.trains for each in cut) and sum(epochs) < _MOST_UNCUT_STEPS:
        return replace(plan, steps=sum(epochs) + crashed.plan.epoch_steps)
    if any(not each.trains for each in cut):
        return replace(crashed.plan, eval_batches=0)
    return plan if cut and "StopIteration" in crashed.failure else None
