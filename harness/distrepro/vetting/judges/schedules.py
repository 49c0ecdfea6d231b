"""Does the learning rate's schedule end when the training does?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import LONG_RUN_SECONDS, is_near, on_one_rank, why_not
from distrepro.vetting.recording import Experiments, Recording

KIND = "lr-schedule"
_MOST_EPOCHS = 1000
_TOO_FAST = (
    "A scheduler that went through `accelerator.prepare` steps once for each rank. Multiply its steps by "
    "the number of ranks, or count them before the loader is prepared."
)
_TOO_SLOW = (
    "Count the schedule's steps from one rank's loader, as `len(loader) * epochs`, not from the whole "
    "dataset."
)


@dataclass(frozen=True)
class Pace:
    """How fast a schedule moves in an epoch that is not cut."""

    per_step: float
    per_epoch: float | None


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    if not (schedules := run.of(notes.Schedule)):
        yield from not_checked("the script uses none of torch's schedulers", KIND)
    for number, schedule in enumerate(schedules):
        yield from _judge_one(run, again, number, schedule)


def _judge_one(
    run: Recording, again: Experiments, number: int, schedule: notes.Schedule
) -> Iterator[Judgement]:
    ranks, pace = len(run.ranks), _pace(run, number)
    if pace is None:
        yield from not_checked("the run was too short to see the schedule move", KIND)
        return
    share = _share(run, number, pace)
    if (share and is_near(share, 1, 0.15)) or (not pace.per_step and pace.per_epoch == 1):
        yield from passed(KIND)
        return
    one = on_one_rank(run, again)
    own = _pace(one, number)
    if own is None:
        yield from not_checked(f"on one rank {why_not(one)}", KIND)
        return
    horizon, alone = schedule.horizon, one.of(notes.Schedule)[number].horizon
    if not pace.per_step and (pace.per_epoch, own.per_epoch, horizon) == (ranks, 1, alone):
        detail = f"{schedule.name} moves {ranks} steps in each epoch, and one on one rank."
        remedy = "Leave a scheduler that steps once an epoch out of `accelerator.prepare`."
        yield Finding(KIND, "mistake", schedule.line, detail, remedy)
    elif not (horizon and alone):
        yield from not_checked(f"{schedule.name} has no last step to compare with", KIND)
    elif _lasts_as_many_epochs(pace, own, horizon, alone):
        yield from passed(KIND)
    else:
        yield from _compare_whole_runs(run, one, again, number, (pace, own))


def _lasts_as_many_epochs(pace: Pace, own: Pace, horizon: int, alone: int) -> bool:
    """`own` and `alone` are the pace and the last step on one rank."""
    if not (pace.per_epoch and own.per_epoch):
        return False
    # To move faster on several ranks is right only if its length was counted in epochs.
    epochs = max(round(alone / own.per_epoch), 1)
    is_faster = pace.per_step > own.per_step and horizon == alone
    if is_faster and abs(alone - epochs * own.per_epoch) > epochs:
        return False
    return is_near(pace.per_epoch / horizon, own.per_epoch / alone, 0.2)


def _compare_whole_runs(
    run: Recording, one: Recording, again: Experiments, number: int, paces: tuple[Pace, Pace]
) -> Iterator[Judgement]:
    ranks, schedule = len(run.ranks), run.of(notes.Schedule)[number]
    shares = []
    for each, pace in zip((run, one), paces, strict=True):
        if each.ending != "whole":
            cut = min(each.plan.epoch_steps, 1)
            plan = replace(
                each.plan,
                steps=_MOST_EPOCHS,
                epoch_steps=cut,
                eval_batches=cut,
                seconds=LONG_RUN_SECONDS,
                reads_data=False,
            )
            each = again(plan, "running it to its end with short epochs, to count the schedule's steps")
        if (share := _share(each, number, pace)) is None:
            has_same_end = schedule.horizon == one.of(notes.Schedule)[number].horizon
            if has_same_end and paces[0].per_step > paces[1].per_step:
                detail = (
                    f"{schedule.name} moves {paces[0].per_step:.3g} times as fast as on one rank, towards "
                    f"the same last step, {schedule.horizon:,}. The run is too long for us to see where it "
                    "ends."
                )
                yield Finding(KIND, "warning", schedule.line, detail, _TOO_FAST)
            yield from not_checked("the run is too long to count its steps", KIND)
            return
        shares.append(share)
        if is_near(shares[0], 1, 0.15):
            break
    ratio = shares[0] / shares[-1] if shares[-1] else 1
    if is_near(shares[-1], 1, 0.15) and any(is_near(ratio, ranks**power, 0.2) for power in (1, -1)):
        yield Finding(
            KIND,
            "mistake",
            schedule.line,
            f"{schedule.name} ends at step {schedule.horizon:,}, but a whole run on {ranks} ranks takes it "
            f"to step {shares[0] * (schedule.horizon or 0):,.0f}. On one rank the two agree.",
            _TOO_FAST if ratio > 1 else _TOO_SLOW,
        )
    elif is_near(ratio, 1, 0.2):
        yield from passed(KIND)
    elif min(shares) > 1 and run.was_cut:  # as with `max_steps`
        yield from not_checked("its epochs outlast the schedule, but it may stop within one", KIND)
    else:
        yield from not_checked(
            f"a whole run covers {shares[0]:.0%} of the schedule, and {shares[-1]:.0%} on one rank", KIND
        )


def _positions(run: Recording, number: int) -> list[tuple[int | None, int, float]]:
    """Before each step of the first optimizer: the pass that trains, its batches so far, and the position."""
    found, during, batches = [], None, 0
    for note in run.said[0]:
        if isinstance(note, notes.Batch) and run.passes[0][note.during].trains:
            during, batches = note.during, note.number + 1
        elif isinstance(note, notes.Step) and note.optimizer == 0 and number < len(note.schedules):
            found.append((during, batches, note.schedules[number]))
    return found


def _pace(run: Recording, number: int) -> Pace | None:
    positions = _positions(run, number)
    if len(positions) < 2:
        return None
    (during, batches, start), (next_during, next_batches, position) = positions[:2]
    if during != next_during:  # an epoch has one step
        return Pace(position - start, position - start)
    if position == start:
        later = next((each[2] for each in positions if each[0] != during), None)
        return None if later is None else Pace(0, later - start)
    length = None if during is None else run.passes[0][during].length
    per_batch = (position - start) / (next_batches - batches) if next_batches > batches else None
    return Pace(position - start, per_batch * length if per_batch and length else None)


def _share(run: Recording, number: int, pace: Pace) -> float | None:
    """How much of the schedule a whole run would cover. None unless the script has come to its end."""
    positions, horizon = _positions(run, number), run.of(notes.Schedule)[number : number + 1]
    if run.ending != "whole" or not positions or not horizon or not horizon[0].horizon:
        return None
    line = _main_line(run, positions[0][0])
    epochs = [each for each in run.passes[0] if each.trains and each.start.line == line]
    total = positions[-1][2] + (pace.per_step or pace.per_epoch or 0)
    # A script that leaves its last epoch by itself counts steps, so the cuts have not made its run shorter.
    counts_epochs = any(each.end and each.end.how != "left" for each in epochs[-1:])
    if pace.per_step and counts_epochs and any(each.was_cut for each in epochs):
        if pace.per_epoch is None:
            return None
        total = positions[0][2] + pace.per_epoch * len(epochs)
    return total / horizon[0].horizon


def _main_line(run: Recording, during: int | None) -> str | None:
    return None if during is None else run.passes[0][during].start.line
