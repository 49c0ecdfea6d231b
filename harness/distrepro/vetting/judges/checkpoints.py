"""Does one rank write each checkpoint, and does the script go on from it where it left off?"""

from collections.abc import Iterator
from dataclasses import replace

from distrepro.grouping import grouped
from distrepro.ranks.supervisor.wording import name_ranks
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed, place_of
from distrepro.vetting.judges.common import is_near, why_not
from distrepro.vetting.recording import Experiments, Recording

_RACE, _RESUME = "checkpoint-race", "resume-state"


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    saves = [(rank, *each) for rank in run.ranks for each in _saves(run, rank)]
    if not saves:
        yield from not_checked("the run did not reach a checkpoint", _RACE, _RESUME)
        return
    yield from passed(_RACE)
    # Writes with a collective between them take turns.
    for (path, _), same in grouped(saves, lambda save: (save[3].path, save[2])).items():
        if path and len(ranks := {rank for rank, *_ in same}) > 1:
            _, step, _, saved = same[0]
            detail = (
                f"After step {step}, {name_ranks(ranks)} write {place_of(path + ':')[0]} at the same time, "
                "which can leave a broken file."
            )
            yield Finding(
                _RACE,
                "mistake",
                saved.line,
                detail,
                "Save on rank 0 alone, or put the rank in the file's name.",
            )
    if steps := [step for _, step, _, _ in saves if step]:
        yield from _resume(run, again, min(steps), any(saved.has_optimizer for *_, saved in saves))
    else:
        yield from not_checked("the run did not reach a checkpoint after a step", _RESUME)


def _saves(run: Recording, rank: int) -> Iterator[tuple[int, int, notes.Saved]]:
    """Each with the steps and the collectives before it."""
    steps = collectives = 0
    for note in run.said[rank]:
        steps += isinstance(note, notes.Step) and note.optimizer == 0
        collectives += isinstance(note, notes.Collective)
        if isinstance(note, notes.Saved):
            yield steps, collectives, note


def _weights(run: Recording) -> list[int]:
    return [each.whole for each in run.of(notes.Weights) if each.optimizer == 0]


def _resume(run: Recording, again: Experiments, saved_at: int, holds_optimizer: bool) -> Iterator[Judgement]:
    plan = replace(run.plan, reads_data=False)
    if len(set(_weights(run))) < 2:
        yield from not_checked(
            "the weights do not change, so a resumed run would look like a new one", _RESUME
        )
        return
    glance = again(replace(plan, steps=1, keeps_files=True), "starting it again beside its checkpoints")
    if _weights(glance)[:1] == _weights(run)[:1] or not (glance.of(notes.Loaded) or glance.step_count):
        yield from not_checked(
            "started again with the same arguments, the script loads no checkpoint", _RESUME
        )
        return
    first = again(replace(plan, steps=saved_at + 2), "running it to its first checkpoint")
    resumed = again(replace(plan, steps=2, keeps_files=True), "resuming it from there")
    steps = [each for each in resumed.of(notes.Step) if each.optimizer == 0]
    if not steps or _weights(resumed)[0] not in _weights(first)[1:]:
        reason = (
            why_not(resumed)
            if not resumed.ran_through
            else "it does not train on from its checkpoint's weights"
        )
        yield from not_checked(f"when the script is started again, {reason}", _RESUME)
        return
    at = _weights(first).index(_weights(resumed)[0], 1)
    rates = [step[0].rate for step in run.steps(0)]
    lost = []
    for trained in resumed.of(notes.Trained):
        own = run.steps(trained.optimizer)
        if (
            own
            and own[-1][0].has_state
            and not own[0][0].has_state
            and not resumed.steps(trained.optimizer)[0][0].has_state
        ):
            lost.append(f"{trained.name}'s state is empty")
    # A rate that happens to be the first one again does not then go on as it did at first.
    went_on = rates[at : at + len(steps)]
    if went_on and _are_near([each.rate for each in steps], rates) and not _are_near(went_on, rates):
        lost.append(f"the learning rate starts over, at {steps[0].rate:.3g} in place of {went_on[0]:.3g}")
    elif restarted := _restarted(run, resumed, at):
        lost.append(restarted)
    if not lost:
        yield from passed(_RESUME)
        return
    is_warm_start = not holds_optimizer and _first_input(resumed) == _first_input(run)
    yield Finding(
        _RESUME,
        "warning" if is_warm_start else "mistake",
        next((each.line for each in resumed.of(notes.Loaded)), steps[0].line),
        f"Started again, the script goes on from the weights after step {at}, but {', and '.join(lost)}.",
        "Save the `state_dict()` of the optimizer and of the scheduler with the weights, and load all three.",
    )


def _are_near(some: list[float], others: list[float]) -> bool:
    return all(is_near(one, other, 1e-9) for one, other in zip(some, others, strict=False))


def _restarted(run: Recording, resumed: Recording, at: int) -> str:
    """The optimizer's state brings back the rate, and so hides at first that its scheduler starts over."""
    if at >= len(run.steps(0)):
        return ""
    start, expected, got = (
        each.steps(0)[step][0].schedules for each, step in ((run, 0), (run, at), (resumed, 0))
    )
    for schedule, first, right, now in zip(resumed.of(notes.Schedule), start, expected, got, strict=False):
        if now == first != right and _first_input(resumed) != _first_input(run):
            return f"{schedule.name} starts over, at step {now:g} in place of {right:g}"
    return ""


def _first_input(run: Recording) -> int | None:
    return next((each.inputs for each in run.of(notes.Forward) if each.trains), None)
