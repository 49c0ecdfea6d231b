"""Do the ranks call the same collectives, and if not, is that because their epochs differ in length?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrepro.grouping import grouped
from distrepro.ranks.supervisor.wording import name_ranks
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed, place_of
from distrepro.vetting.judges.common import LONG_RUN_SECONDS, differ, why_not
from distrepro.vetting.recording import Call, Experiments, Pass, Recording

_CONDITIONAL, _UNEVEN = "rank-conditional-collective", "uneven-batches"
_SAME_SHAPES = "Give this call the same shapes and the same parameters on every rank."
_ON_EVERY_RANK = (
    "Make this call on every rank, and put only what follows it under the test of the rank. For work on "
    "one rank, use the model without its wrapper."
)
_EVEN_OUT = (
    "Give every rank the same number of batches, as a DistributedSampler does, or put DDP's `join()` "
    "around the loop."
)


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    shared = [*run.shared_passes(trains=True), *run.shared_passes(trains=False)]
    known = [parts for parts in shared if all(each.length is not None for each in parts)]
    uneven = [parts for parts in known if differ(each.length for each in parts)]
    uneven = [parts for parts in uneven if parts[0].trains or _has_collectives(run, parts)]
    reached = [parts for parts in uneven if any(each.end and each.end.how == "exhausted" for each in parts)]
    if run.ending == "stuck" and (culprits := [parts for parts in reached if _shows_in_calls(run, parts)]):
        yield _uneven(culprits[0], run)
        yield from not_checked("the uneven batches stop the ranks first", _CONDITIONAL)
        return
    yield from _collectives(run if uneven or not _cuts_may_mislead(run) else _uncut(run, again))
    if not known:
        yield from not_checked("no loader's epoch could be counted on every rank", _UNEVEN)
    elif not uneven:
        yield from passed(_UNEVEN)
    elif not run.ran_through:
        yield from not_checked("the ranks' epochs differ in length, but the run ended early", _UNEVEN)
    else:
        yield from _try_uneven(_uncut(run, again), uneven[0])


def _has_collectives(run: Recording, parts: Sequence[Pass]) -> bool:
    """Between its batches. Without them, ranks may evaluate as many as they like."""
    for said, own in zip(run.said, parts, strict=True):
        between = said[said.index(own.forwards[0]) : said.index(own.forwards[-1])]
        if any(isinstance(each, notes.Collective) for each in between):
            return True
    return run.ending == "stuck"


def _cuts_may_mislead(run: Recording) -> bool:
    """Runs are cut by steps. Where ranks step at different times, that can hide a hang, or make one."""
    if run.ending == "stuck":
        passes = [parts for parts in run.shared_passes(trains=True) if any(each.was_cut for each in parts)]
        return any(differ(len(each.batches) for each in parts) for parts in passes)
    forwards = (sum(each.trains for each in run.of(notes.Forward, rank)) for rank in run.ranks)
    return run.ran_through and (differ(forwards) or not all(run.of(notes.Ended, rank) for rank in run.ranks))


def _uncut(run: Recording, again: Experiments) -> Recording:
    plan = replace(run.plan, steps=0, epoch_steps=0, eval_batches=0, seconds=LONG_RUN_SECONDS)
    return again(replace(plan, reads_data=False), "running it uncut, since the ranks are not in step")


def _try_uneven(whole: Recording, parts: Sequence[Pass]) -> Iterator[Judgement]:
    evaluates_again = not parts[0].trains and len(whole.shared_passes(trains=False)) > 1
    if whole.ending == "stuck":
        yield _uneven(parts, whole)
    elif whole.ending == "whole" or (whole.ending == "slow" and evaluates_again):
        yield from passed(_UNEVEN)
    else:
        detail = f"{_lengths(parts)} An uncut run would show whether the ranks hang, but {why_not(whole)}."
        yield Finding(_UNEVEN, "warning", parts[0].start.line, detail, _EVEN_OUT)


def _shows_in_calls(run: Recording, parts: Sequence[Pass]) -> bool:
    """A rank with more batches is stuck in a call of the loop, and not in one that comes after it."""
    longest = max(run.ranks, key=lambda rank: parts[rank].length or 0)
    call = run.unpaired[longest] if run.unpaired else None
    last = run.passes[longest][-1]
    return bool(call and (call.note.is_wrappers or not last.end or last.end.how == "left"))


def _lengths(parts: Sequence[Pass]) -> str:
    by_length = grouped(range(len(parts)), lambda rank: parts[rank].length)
    return (
        "A pass over this loader has "
        + ", and ".join(f"{length} batches on {name_ranks(ranks)}" for length, ranks in by_length.items())
        + "."
    )


def _uneven(parts: Sequence[Pass], stuck: Recording) -> Finding:
    detail = f"{_lengths(parts)} The ranks then get stuck. {_calls(stuck.unpaired)}"
    return Finding(_UNEVEN, "mistake", parts[0].start.line, detail.strip(), _EVEN_OUT)


def _collectives(run: Recording) -> Iterator[Judgement]:
    calls = [each for each in run.unpaired if each]
    if run.ending != "stuck":
        is_checked = run.ran_through and run.step_count
        yield from passed(_CONDITIONAL) if is_checked else not_checked("the run ended early", _CONDITIONAL)
    elif not calls:
        detail = run.failure.partition("\n")[0]
        yield Finding(
            _CONDITIONAL,
            "mistake",
            _last_line(run),
            f"The ranks are in a deadlock: {detail}.",
            "Make the ranks' calls in one order.",
        )
    else:
        # The odd one out is the script's own call, on the fewest ranks; rank 0 is the usual exception.
        callers = Counter(each.note.line for each in calls)
        odd = min(calls, key=lambda each: (each.note.is_wrappers, callers[each.note.line]))
        is_one_call = len(calls) == len(run.unpaired) and not differ(
            (each.note.line, each.note.name) for each in calls
        )
        yield Finding(
            _CONDITIONAL,
            "mistake",
            odd.note.line,
            "The ranks' collectives do not pair up, which hangs or mixes up their data. "
            f"{_calls(run.unpaired)}",
            _SAME_SHAPES if is_one_call else _ON_EVERY_RANK,
        )


def _last_line(run: Recording) -> str:
    return next((note.line for note in reversed(run.said[0]) if hasattr(note, "line")), "")


def _calls(calls: Sequence[Call | None]) -> str:
    def words(rank: int) -> str:
        call = calls[rank]
        return "{} at {}:{}".format(call.text, *place_of(call.note.line)) if call else "no such call"

    return " ".join(
        f"{name_ranks(ranks).capitalize()}: {text}."
        for text, ranks in grouped(range(len(calls)), words).items()
    )
