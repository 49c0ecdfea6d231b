"""Runs the script once, and then lets each judge ask for the runs that would confirm its suspicions."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from distrepro.errors import UserError
from distrepro.ranks.limits import MAX_RANKS
from distrepro.text import count
from distrepro.vetting import judges, notes
from distrepro.vetting.findings import KINDS, Failure, Verdict, combined, not_checked
from distrepro.vetting.judges.known_bugs import KnownBug
from distrepro.vetting.plan import Plan
from distrepro.vetting.recording import Recording
from distrepro.vetting.runner import ScriptRunner, Settings, StartsOwnRanks
from distrepro.vetting.sandbox.confinement import confined
from distrepro.vetting.sandbox.views import Views
from distrepro.vetting.script import Script

# What a failure says, and what of ours may have caused it.
_CAUSES = {
    r"offline|Network is unreachable|name resolution|couldn't connect|ConnectError|ConnectionError": (
        "The script has no network. Download what it needs first, or pass --network."
    ),
    r"Read-only file system|Value too large for defined|Invalid cross-device link|Device or resource busy": (
        "The sandbox may be the cause: it could not give the script a copy of that file or folder to change."
    ),
    r"\b(cuda|nccl|gpus?|gloo|cpu|triton|flash.attn|apex|device)\b|distrepro": (
        "Our redirection from GPUs to the CPU may be the cause. Try turning off what needs a GPU."
    ),
}


def vet(
    script: Script, settings: Settings, bugs: Sequence[KnownBug], sandbox: bool, note: Callable[[str], None]
) -> Verdict:
    work = partial(_investigate, script, settings, bugs, note)
    if not sandbox:
        return work(None)
    named = [word.rpartition("=")[2] for word in script.arguments if "\0" not in word]
    written = [os.getcwd(), script.folder, os.path.expanduser("~/.cache"), tempfile.gettempdir(), *named]
    return confined(work, settings.network, written)


def _investigate(
    script: Script,
    settings: Settings,
    bugs: Sequence[KnownBug],
    note: Callable[[str], None],
    views: Views | None,
) -> Verdict:
    with ScriptRunner(script, settings, views, note) as runner:
        note(f"starting {count(settings.ranks, 'rank')}")
        runner.start()
        runs = _Runs(runner, script.mentions_spawn(), note)
        first = runs.first(Plan(settings.ranks))
        failure = _failure(first, settings)
        judgements = judges.judge(first, runs, bugs) if _has_group(first) else []
    findings, checks = combined(
        judgements or not_checked("the script did not get as far as training on several ranks", *KINDS)
    )
    changes = list(dict.fromkeys(each.text for each in first.of(notes.Changed)))
    if first.ending == "slow" and not failure:
        changes.append(
            f"The run was ended after {settings.seconds:g} s. With --timeout or smaller batches, it would get further."
        )
    return Verdict(findings, checks, first.plan.ranks, first.step_count, changes, failure)


class _Runs:
    def __init__(self, runner: ScriptRunner, may_spawn: bool, note: Callable[[str], None]) -> None:
        self._runner, self._may_spawn, self._note = runner, may_spawn, note
        self._made: list[Recording] = []

    def first(self, plan: Plan) -> Recording:
        try:
            found = self._run(plan, "running the script")
        except StartsOwnRanks as own:
            if self._runner.starts_own_ranks or not 1 < own.ranks <= MAX_RANKS:
                raise UserError(
                    f"the script starts its own ranks for a group of {own.ranks}, but vet needs all of 2 to {MAX_RANKS} ranks on this machine"
                ) from None
            self._runner.starts_own_ranks, self._may_spawn = True, False
            return self.first(replace(plan, ranks=own.ranks))
        if found.ending == "crashed" and found.was_cut:
            return self._run(replace(plan, epoch_steps=0, eval_batches=0), "running it with whole epochs")
        # What such a script does before it starts its ranks may fail when it is done several times.
        if found.ending == "crashed" and not found.of(notes.Joined) and self._may_spawn:
            self._may_spawn = False
            self._runner.starts_own_ranks = True
            return once if (once := self.first(plan)).of(notes.Joined) else found
        return found

    def __call__(self, plan: Plan, purpose: str) -> Recording:
        known = (each for each in self._made if each.plan == plan)
        try:
            return next(known, None) or self._run(plan, purpose)
        except StartsOwnRanks:
            return Recording(
                plan, [[]] * plan.ranks, "crashed", failure="it always starts the same number of ranks"
            )

    def _run(self, plan: Plan, purpose: str) -> Recording:
        self._note(purpose)
        self._made.append(self._runner.run(plan))
        return self._made[-1]


def _has_group(run: Recording) -> bool:
    return all(
        any(each.world_size == run.plan.ranks for each in run.of(notes.Joined, rank)) for rank in run.ranks
    )


def _failure(run: Recording, settings: Settings) -> Failure | None:
    if run.ending == "out of memory":
        assert settings.memory
        return Failure(
            f"The ranks were ended as they passed the limit of {settings.memory / 2**30:.3g} GB of memory.",
            "Give the script a smaller model or smaller batches, or raise the limit with --memory.",
        )
    if run.ending == "crashed":
        return Failure(run.failure, _advice(run))
    if run.ending == "slow" and not run.step_count:
        return Failure(
            run.failure, "Give the script a smaller model or less data, or allow more time with --timeout."
        )
    if run.ending != "stuck" and not _has_group(run):
        sizes = sorted({each.world_size for rank in run.ranks for each in run.of(notes.Joined, rank)})
        made = f"a group of {count(sizes[0], 'rank')}" if sizes else "no process group"
        return Failure(
            f"The script made {made}, though it was started on {run.plan.ranks} ranks.",
            "Give it the arguments that it needs for distributed training.",
        )
    if run.ending != "stuck" and not run.step_count:
        return Failure(
            "The script ended without a step of an optimizer.",
            "Give it the arguments that make it train, and no checkpoint of a finished run.",
        )
    return None


def _advice(run: Recording) -> str:
    last_words = run.failure.strip().partition("\n")[0] + "\n".join(run.failure.strip().splitlines()[-3:])
    for pattern, advice in _CAUSES.items():
        if re.search(pattern, last_words, re.IGNORECASE):
            return advice
    if run.of(notes.Changed):
        return "The smaller model that we built may be the cause."
    return "Nothing in the error points to our redirection to the CPU, so the script would probably fail on GPUs too."
