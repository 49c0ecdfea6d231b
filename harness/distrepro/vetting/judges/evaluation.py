"""Does the result that rank 0 reports count each held-out sample once?"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrepro.grouping import grouped
from distrepro.text import one_line
from distrepro.vetting import notes
from distrepro.vetting.findings import Check, Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import differ, is_one_dataset, on_one_rank, why_not
from distrepro.vetting.judges.spoiling import NoAnswer, all_outputs, copies_and_originals, effect
from distrepro.vetting.recording import Experiments, Pass, Recording

_PADDING, _ONE_SHARD = "eval-padding", "eval-one-shard"
_KINDS = (_PADDING, _ONE_SHARD)
_UNCUT_SECONDS = 60.0
_PUT_TOGETHER = (
    "Sum the counts over the ranks with `all_reduce`, or gather the predictions, before you report them; or "
    "give rank 0 all the data. In Lightning, log with `sync_dist=True`."
)


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    if not _evaluations(run):
        yield from not_checked("the run did not reach an evaluation over a DataLoader", *_KINDS)
    elif not run.ran_through:
        yield from not_checked("the run ended early", *_KINDS)
    elif run.is_model_parallel:
        yield from not_checked("the ranks compute parts of one model", *_KINDS)
    else:
        yield from passed(*_KINDS)
        for line in dict.fromkeys(parts[0].start.line for parts in _sharded(run)):
            yield from _judge_loader(run, again, line)
        yield from _on_rank_zero_alone(run, again)


def _on_rank_zero_alone(run: Recording, again: Experiments) -> Iterator[Judgement]:
    """That is right with the whole dataset, and wrong with a loader that is still sharded."""
    shared = {parts[0].start.line for parts in run.shared_passes(trains=False)}
    if not shared and any(not each.trains for each in run.of(notes.Forward, 1)):
        yield from not_checked("other ranks evaluate too, but only rank 0 reads a loader", *_KINDS)
    for line, passes in _evaluations(run).items():
        read, dataset = len(passes[0].order), passes[0].dataset
        if line not in shared and dataset and 0 < read < (dataset.size or 0) * 0.75:
            try:
                if _reads_more_alone(run, again, passes[0]):
                    yield _one_shard(run, again, [[each] for each in passes])
            except NoAnswer as problem:
                yield from not_checked(f"rank 0 evaluates only part of a dataset, and {problem}", _ONE_SHARD)


def _evaluations(run: Recording) -> dict[str, list[Pass]]:
    """Rank 0's, by their loader's line."""
    return grouped(
        (each for each in run.passes[0] if each.forwards and not each.trains), lambda each: each.start.line
    )


def _judge_loader(run: Recording, again: Experiments, line: str) -> Iterator[Judgement]:
    reduction = _reduction(run, _sharded(run, line)[0][0])
    if reduction and reduction.is_trainers:
        yield from not_checked("Trainer gathers the results itself", *_KINDS)
        return
    passes = _sharded(run, line)
    # Most scripts report an evaluation at once, and then the experiments can stop there.
    brief = replace(run, plan=replace(run.plan, steps=run.steps_before(passes[0][0]) + 1))
    for tried in [brief, run] if len(passes) > 1 else [run]:
        found = _one_shard(tried, again, passes)
        if found == Check(_ONE_SHARD, "passed"):
            break
    yield found
    if isinstance(found, Finding):
        yield from not_checked("the ranks' results are never put together", _PADDING)
    else:
        yield from _padding(tried, again, line, reduction.line if reduction else line, found)


def _sharded(run: Recording, line: str | None = None) -> list[Sequence[Pass]]:
    """The first pass over a dataset decides, since the indices of late ones are not read."""
    shared = [parts for parts in run.shared_passes(trains=False) if line in (None, parts[0].start.line)]
    by_dataset = grouped(shared, lambda parts: (parts[0].start.line, parts[0].start.dataset))
    return [parts for same in by_dataset.values() if _have_own_samples(same[0]) for parts in same]


def _have_own_samples(parts: Sequence[Pass]) -> bool:
    """An order of its own does not make a rank's samples a shard."""
    if any(each.samples is None for each in parts):
        return differ(each.batches[0].content for each in parts)
    if parts[0].indices is None:
        return differ(set(each.rows) for each in parts)
    return _is_split_beforehand(parts) or differ(sorted(each.order) for each in parts)


def _is_split_beforehand(parts: Sequence[Pass]) -> bool:
    return all(each.dataset for each in parts) and not is_one_dataset(parts)


def _total_and_distinct(parts: Sequence[Pass]) -> tuple[int, int]:
    indices = [index for each in parts for index in each.order]
    return len(indices), len(set(indices))


def _reads_more_alone(run: Recording, again: Experiments, own: Pass) -> bool:
    """A shard grows when there are no other ranks. A sample that is drawn from all the data does not."""
    if not own.samples:
        raise NoAnswer("the evaluation is too long to read to its end")
    one = on_one_rank(run, again)
    alone = _evaluations(one).get(own.start.line)
    if not alone or alone[0].samples is None:
        raise NoAnswer(f"on one rank {why_not(one)}")
    return alone[0].samples > 1.3 * own.samples


def _doubt_of_shards(run: Recording, again: Experiments, parts: Sequence[Pass]) -> str:
    """Empty if the ranks' samples are known to be shards."""
    own, (total, distinct) = parts[0], _total_and_distinct(parts)
    divide_one_dataset = own.dataset and own.dataset.size == distinct > total - len(parts)
    try:
        if divide_one_dataset or _reads_more_alone(run, again, own):
            return ""
    except NoAnswer as problem:
        return f"That is wrong if they are a shard of the data, which we could not see: {problem}."
    return "That is right if they are meant as a random sample of the data."


def _one_shard(run: Recording, again: Experiments, passes: Sequence[Sequence[Pass]]) -> Judgement:
    first, others = passes[0], range(1, len(passes[0]))
    try:
        if others and effect(run, again, all_outputs(passes, others), "the other ranks' evaluation"):
            return Check(_ONE_SHARD, "passed")
        if shown := effect(run, again, all_outputs(passes, [0]), "rank 0's evaluation"):
            if others and (doubt := _doubt_of_shards(run, again, first)):
                detail = (
                    f"Rank 0 reports `{one_line(shown.line, 100)}` from its own samples, and not the other "
                    f"ranks'. {doubt}"
                )
                return Finding(_ONE_SHARD, "note", first[0].forwards[0].line, detail, _PUT_TOGETHER)
            rest = "and not when we spoil all the others'" if others else "and no other rank evaluates"
            return Finding(
                _ONE_SHARD,
                "mistake",
                first[0].forwards[0].line,
                f"Rank 0 evaluates 1/{len(run.ranks)} of the data, and reports its own result: "
                f"`{one_line(shown.line, 100)}`. That changes when we spoil rank 0's outputs, {rest}.",
                _PUT_TOGETHER,
            )
    except NoAnswer as problem:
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
    total, distinct = _total_and_distinct(first)
    if total == distinct or _is_split_beforehand(first):
        yield from passed(_PADDING)
        return
    seen = (
        f"The ranks evaluate {total:,} samples in place of {distinct:,}, since copies even out their shards."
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
            raise NoAnswer(f"a whole evaluation was needed, but {why_not(run)}")
        copies, originals = copies_and_originals(_sharded(run, line))
        shown = effect(run, again, copies, "the padded copies")
        control = effect(run, again, originals, "the samples that were copied")
        if not (shown or control):
            raise NoAnswer("so few samples change nothing that is printed, perhaps since it is rounded")
        if shown and control:  # a script that keeps one result for each id may well keep the copy's
            detail = (
                f"{seen} They count: when we spoil their outputs alone, `{one_line(shown.line, 100)}` gets "
                f"{shown.after} in place of {shown.before}."
            )
            yield Finding(_PADDING, "mistake", gathered_at, detail, remedy)
        else:
            yield from passed(_PADDING)
    except NoAnswer as problem:
        yield Finding(
            _PADDING, "note", line, f"{seen} We could not see whether they count: {problem}.", remedy
        )
