"""Do the ranks, and a loader's workers, train on different samples?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrepro.grouping import grouped
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import differ, why_not
from distrepro.vetting.recording import Experiments, Pass, Recording

_SEED_BY_RANK = "Add the rank to the seed that draws the batches."
_SHARD = "Shard the data by rank: give the loader a DistributedSampler, or pass it to `accelerator.prepare`."


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    yield from _same_batches(run, again)
    yield from _worker_duplicates(run, again)


def training_forwards(run: Recording, rank: int) -> list[notes.Forward]:
    passes = run.passes[rank]
    forwards = [each for each in run.of(notes.Forward, rank) if each.trains and each.inputs is not None]
    return [each for each in forwards if each.during is not None and passes[each.during].trains] or forwards


def _shared_forwards(run: Recording) -> list[tuple[notes.Forward, ...]]:
    return list(zip(*(training_forwards(run, rank) for rank in run.ranks), strict=False))


def has_same_batches(run: Recording) -> bool:
    forwards = _shared_forwards(run)
    return bool(forwards) and not any(differ(each.inputs for each in forward) for forward in forwards)


def _same_batches(run: Recording, again: Experiments) -> Iterator[Judgement]:
    kind, forwards = "same-batches", [each[0] for each in _shared_forwards(run)]
    if not forwards or not run.step_count:
        yield from not_checked("no module with weights was called with a tensor in training", kind)
    elif not has_same_batches(run):
        yield from passed(kind)
    elif run.is_model_parallel or run.exchanges:
        yield from not_checked("the ranks compute parts of one model, and so may share a batch", kind)
    elif not differ(each.inputs for each in forwards):
        detail = f"All {len(forwards)} forward passes get one and the same input, on every rank."
        yield Finding(kind, "note", forwards[0].line, detail, "That is right only for a benchmark or a test.")
    else:
        during = forwards[0].during
        line = forwards[0].line if during is None else run.passes[0][during].start.line
        seen = f"All {len(run.ranks)} ranks get the same inputs in each of {len(forwards)} forward passes"
        remedy = _SEED_BY_RANK if during is None else _SHARD
        if doubt := _why_work_may_differ(run, again):
            yield Finding(kind, "note", line, f"{seen}. {doubt}", remedy)
        else:
            yield Finding(kind, "mistake", line, f"{seen}, so they do the work of one.", remedy)


def _why_work_may_differ(run: Recording, again: Experiments) -> str:
    if _has_equal_gradients(run):
        return ""
    plan = replace(run.plan, steps=2, seeds_alike=True, reads_data=False)
    alike = again(plan, "running it with the same dropout on every rank")
    if not alike.steps(0):
        return f"A run with equal random numbers would show whether that matters, but {why_not(alike)}."
    if _has_equal_gradients(alike):
        return ""
    return (
        "Yet their gradients differ, with equal random numbers too. That is right if the model or the loss "
        "takes each rank's own part."
    )


def _has_equal_gradients(run: Recording) -> bool:
    """In the first step, before they are averaged."""
    return any(not differ((own.local_sum, own.local_norm) for own in step) for step in run.steps(0)[:1])


def _worker_duplicates(run: Recording, again: Experiments) -> Iterator[Judgement]:
    kind = "worker-duplicates"
    if not (passes := [each for each in run.passes[0] if each.trains and len(each.batches) > 1]):
        yield from not_checked("no DataLoader gave two batches for training", kind)
    for line, (own, *_) in grouped(passes, lambda each: each.start.line).items():
        yield from passed(kind)
        for what, contents in (("batches", _batches), ("samples", _streamed)):
            if own.start.workers < 2 or _share_of_repeats(several := contents(own)) < 1 / 4:
                continue
            plan = replace(run.plan, most_workers=1, steps=6)
            alone = again(plan, "running it with one worker for each loader").passes[0]
            one = next((contents(each) for each in alone if each.trains and each.start.line == line), ())
            if not one:
                yield from not_checked(f"{what} repeat, but the run with one worker failed", kind)
            # Samples that are drawn at random repeat twice as often, at most, among twice as many.
            elif _share_of_repeats(one) < _share_of_repeats(several) / 3:
                yield Finding(
                    kind,
                    "mistake",
                    line,
                    f"With {own.start.workers} workers, {_repeats(several)} of its first {len(several)} "
                    f"{what} are repeats. With one, {_repeats(one)} of {len(one)} are.",
                    "Each worker has a copy of the dataset. Use `torch.utils.data.get_worker_info()` to give "
                    "each its own part, or its own seed.",
                )


def _batches(own: Pass) -> Sequence[int]:
    return [batch.content for batch in own.batches]


def _streamed(own: Pass) -> Sequence[int]:
    return own.dataset.rows if own.dataset and own.dataset.is_stream else ()


def _repeats(contents: Sequence[int]) -> int:
    return len(contents) - len(set(contents))


def _share_of_repeats(contents: Sequence[int]) -> float:
    return _repeats(contents) / max(len(contents), 1)
