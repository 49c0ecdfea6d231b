"""Does the result that rank 0 reports count each held-out sample once? Spoiling outputs shows what counts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrepro.grouping import grouped
from distrepro.text import one_line
from distrepro.vetting import notes
from distrepro.vetting.findings import Check, Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import differ, why_not
from distrepro.vetting.judges.printed import Difference, difference
from distrepro.vetting.plan import Plan
from distrepro.vetting.recording import Experiments, Pass, Recording

_PADDING, _ONE_SHARD = "eval-padding", "eval-one-shard"
_KINDS = (_PADDING, _ONE_SHARD)
_UNCUT_SECONDS = 60.0

Spoiled = list[list[int]]


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    if not any(not each.trains and each.forwards for each in run.passes[0]):
        yield from not_checked("the run did not reach an evaluation over a DataLoader", *_KINDS)
    elif not run.ran_through:
        yield from not_checked("the run ended early", *_KINDS)
    elif run.is_model_parallel:
        yield from not_checked("the ranks compute parts of one model", *_KINDS)
    else:
        yield from passed(*_KINDS)
        for line in dict.fromkeys(parts[0].start.line for parts in _sharded(run)):
            yield from _judge_loader(run, again, line)


def _judge_loader(run: Recording, again: Experiments, line: str) -> Iterator[Judgement]:
    reduction = _reduction(run, _sharded(run, line)[0][0])
    if reduction and reduction.is_trainers:
        yield from not_checked("Trainer gathers the results itself", *_KINDS)
        return
    passes = _sharded(run, line)
    # Most scripts report an evaluation at once, and then the experiments can stop there.
    brief = replace(run, plan=replace(run.plan, steps=_steps_before(run, passes[0][0]) + 1))
    for tried in [brief, run] if len(passes) > 1 else [run]:
        found = _one_shard(tried, again, line)
        if isinstance(found, Finding) or found.outcome == "passed":
            break
    yield found
    if isinstance(found, Finding):
        yield from not_checked("the ranks' results are never put together", _PADDING)
    else:
        yield from _padding(tried, again, line, reduction.line if reduction else line, found)


def _sharded(run: Recording, line: str | None = None) -> list[Sequence[Pass]]:
    shared = [parts for parts in run.shared_passes(trains=False) if line in (None, parts[0].start.line)]
    return [
        parts
        for parts in shared
        if differ(each.order[:50] or each.batches[0].content for each in parts) and not _reads_all(parts)
    ]


def _reads_all(parts: Sequence[Pass]) -> bool:
    """Each rank has the same samples, in an order of its own."""
    return bool(parts[0].order) and not differ(set(each.order) for each in parts)


def _one_shard(run: Recording, again: Experiments, line: str) -> Judgement:
    passes = _sharded(run, line)

    def all_of(ranks: Sequence[int]) -> Spoiled:
        return [
            [rank, forward.number, batch]
            for parts in passes
            for rank in ranks
            for batch, forward in _by_batch(parts[rank])
        ]

    first = passes[0]
    try:
        if _effect(
            run,
            again,
            all_of(run.ranks[1:]),
            "the other ranks' evaluation",
        ):
            return Check(_ONE_SHARD, "passed")
        if shown := _effect(run, again, all_of([0]), "rank 0's evaluation"):
            return Finding(
                _ONE_SHARD,
                "mistake",
                first[0].forwards[0].line,
                f"Rank 0 evaluates 1/{len(first)} of the data, and reports its own result: "
                f"`{one_line(shown.line, 100)}`. That changes when we spoil rank 0's outputs, and not when "
                "we spoil all the others'.",
                "Sum the counts over the ranks with `all_reduce`, or gather the predictions, before you "
                "report them. In Lightning, log with `sync_dist=True`.",
            )
    except _NoAnswer as problem:
        return Check(_ONE_SHARD, "not checked", str(problem))
    return Check(_ONE_SHARD, "not checked", "rank 0 prints nothing that depends on the evaluation")


def _reduction(run: Recording, own: Pass) -> notes.Collective | None:
    """The first collective that may put this pass's results together."""
    said = run.said[0]
    for note in said[said.index(own.forwards[0]) :]:
        if isinstance(note, notes.Step):
            break
        if (
            isinstance(note, notes.Collective)
            and not note.is_wrappers
            and re.search("reduce|gather", note.name)
        ):
            return note
    return None


def _padding(
    run: Recording, again: Experiments, line: str, gathered_at: str, reported: Check
) -> Iterator[Judgement]:
    first = _sharded(run, line)[0]
    if any(each.indices is None for each in first):
        yield from not_checked("the evaluation's indices could not be read", _PADDING)
        return
    total, distinct = (
        sum(len(each.order) for each in first),
        len({index for each in first for index in each.order}),
    )
    datasets = [each.dataset.rows[:3] for each in first if each.dataset]
    if total == distinct or (datasets and differ(datasets)):
        yield from passed(_PADDING)
        return
    seen = (
        f"The ranks evaluate {total:,} samples, of which {total - distinct} are copies that even out their "
        "shards."
    )
    remedy = (
        "Drop the copies before you compute the result: use `gather_for_metrics`, or cut what you gather "
        "to the dataset's length."
    )
    if reported.outcome != "passed":
        yield from not_checked(reported.reason, _PADDING)
        return
    if any(each.was_cut for each in first):
        plan = replace(run.plan, eval_batches=0, seconds=_UNCUT_SECONDS, reads_data=False)
        run = again(plan, "running it with a whole evaluation")
    try:
        if not run.ran_through:
            raise _NoAnswer(f"a whole evaluation was needed, but {why_not(run)}")
        copies, originals = _copies(_sharded(run, line))
        shown = _effect(run, again, copies, "the padded copies")
        # A script that keeps one result for each id may well keep the copy's.
        if shown and _effect(run, again, originals, "the samples that were copied"):
            detail = (
                f"{seen} They count: when we spoil their outputs alone, `{one_line(shown.line, 100)}` gets "
                f"{shown.after} in place of {shown.before}."
            )
            yield Finding(_PADDING, "mistake", gathered_at, detail, remedy)
        else:
            yield from passed(_PADDING)
    except _NoAnswer as problem:
        yield Finding(
            _PADDING, "note", line, f"{seen} We could not see whether they count: {problem}.", remedy
        )


def _steps_before(run: Recording, own: Pass) -> int:
    earlier = run.said[0][: run.said[0].index(own.start)]
    return sum(isinstance(each, notes.Step) and each.optimizer == 0 for each in earlier)


def _by_batch(own: Pass) -> Iterator[tuple[int, notes.Forward]]:
    """Forward passes that follow the last batch's, such as to draw a sample, are left out."""
    each = max(len(own.forwards) // len(own.batches), 1)
    return ((at // each, forward) for at, forward in enumerate(own.forwards[: each * len(own.batches)]))


def _copies(passes: Sequence[Sequence[Pass]]) -> tuple[Spoiled, Spoiled]:
    copies: Spoiled = []
    originals: Spoiled = []
    for parts in passes:
        places = sorted(
            (batch, rank, row, index)
            for rank, own in enumerate(parts)
            for batch, indices in enumerate(own.indices or ())
            for row, index in enumerate(indices)
        )
        forwards = [grouped(_by_batch(own), lambda pair: pair[0]) for own in parts]
        for same in grouped(places, lambda place: place[3]).values():
            for at, (batch, rank, row, _) in enumerate(same if len(same) > 1 else ()):
                (copies if at else originals).extend(
                    [rank, forward.number, batch, row] for _, forward in forwards[rank].get(batch, ())
                )
    if not copies:
        raise _NoAnswer("the copies did not reach the model")
    return copies, originals


class _NoAnswer(Exception):
    pass


def _effect(clean: Recording, again: Experiments, spoiled: Spoiled, what: str) -> Difference | None:
    """Predictions are made right, and then wrong, since either may leave an accuracy as it was.

    Where runs differ, both are made again, since that may be noise.
    """

    first = _sharded(clean)[0][0]

    def output(plan: Plan, purpose: str) -> str:
        found = again(replace(plan, reads_data=False), purpose)
        if not found.ran_through:
            raise _NoAnswer(f"with spoilt outputs {why_not(found)}")
        if found.of(notes.Weights)[:2] != clean.of(notes.Weights)[:2] and _steps_before(clean, first) > 1:
            raise _NoAnswer("two runs of the script differ by themselves")
        return found.output

    purpose = f"running it with {what} spoilt"
    for makes_right in (True, False):
        plan = replace(clean.plan, spoiled=spoiled, makes_right=makes_right)
        if difference([clean.output], [spoilt := output(plan, purpose)]):
            second = output(replace(clean.plan, repeat=1), "running it again, to see what varies by itself")
            spoilts = [spoilt, output(replace(plan, repeat=1), purpose)]
            if found := difference([clean.output, second], spoilts):
                return found
    return None
