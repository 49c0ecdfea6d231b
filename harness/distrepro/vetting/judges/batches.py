"""Do the ranks, and a loader's workers, train on different samples? Are the held-out ones kept apart?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrepro.text import count
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import differ, why_not
from distrepro.vetting.recording import Experiments, Pass, Recording

_SEED_BY_RANK = "Add the rank to the seed that draws the batches."
_SHARD = "Shard the data by rank: give the loader a DistributedSampler, or pass it to `accelerator.prepare`."
_FEWEST_LEAKED = 6  # fewer may be samples that the data really holds twice


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    yield from _same_batches(run, again)
    yield from _worker_duplicates(run, again)
    yield from split_leak(run)


def _training_forwards(run: Recording, rank: int) -> list[notes.Forward]:
    passes = run.passes[rank]
    forwards = [each for each in run.of(notes.Forward, rank) if each.trains and each.inputs is not None]
    return [each for each in forwards if each.during is not None and passes[each.during].trains] or forwards


def _shared_forwards(run: Recording) -> list[tuple[notes.Forward, ...]]:
    return list(zip(*(_training_forwards(run, rank) for rank in run.ranks), strict=False))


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
    for line in dict.fromkeys(each.start.line for each in passes):
        own = next(each for each in passes if each.start.line == line)
        repeated, total = _repeats(own)
        if own.start.workers < 2 or repeated < total / 4:
            yield from passed(kind)
            continue
        alone = again(
            replace(run.plan, most_workers=1, steps=6), "running it with one worker for each loader"
        )
        other = next((each for each in alone.passes[0] if each.trains and each.start.line == line), None)
        repeated_alone, total_alone = _repeats(other) if other else (0, 0)
        if not total_alone:
            yield from not_checked("batches repeat, but the run with one worker failed", kind)
        elif repeated_alone / total_alone < repeated / total - 0.2:
            yield Finding(
                kind,
                "mistake",
                line,
                f"With {own.start.workers} workers, {repeated} of the first {total} that it gives are "
                f"repeats. With one, {repeated_alone} of {total_alone} are.",
                "Each worker has a copy of the dataset. Use `torch.utils.data.get_worker_info()` to give "
                "each its own part, or its own seed.",
            )
        else:
            yield from passed(kind)


def _repeats(own: Pass) -> tuple[int, int]:
    """How many are repeats, and of how many: of a stream's samples, or else of the batches."""
    if own.dataset and own.dataset.is_stream and own.dataset.rows:
        rows = list(own.dataset.rows)
    else:
        rows = [batch.content for batch in own.batches]
    return len(rows) - len(set(rows)), len(rows)


def split_leak(run: Recording) -> Iterator[Judgement]:
    kind = "split-leak"
    evidence = [
        [_by_datasets(run, rank) for rank in run.ranks],
        [_by_inputs(run, rank) for rank in run.ranks],
    ]
    usable = [each for each in evidence if any(own[0] for own in each) and any(own[1] for own in each)]
    if not usable:
        yield from not_checked("the script did not get to both training and evaluating", kind)
        return
    overlaps_within = any(trained & held for sets in usable for trained, held in sets) or _share_rows(run)
    for sets in usable:
        held_out = set().union(*(held for _, held in sets))
        leaked = held_out & set().union(*(trained for trained, _ in sets))
        if len(leaked) >= _FEWEST_LEAKED and not overlaps_within:
            lines = [
                each.start.line for own in run.passes for each in own if not each.trains and each.forwards
            ]
            lines += [
                each.line for rank in run.ranks for each in run.of(notes.Forward, rank) if not each.trains
            ]
            yield Finding(
                kind,
                "mistake",
                lines[0],
                f"Of {count(len(held_out), 'held-out sample')} that were seen, another rank trains on "
                f"{len(leaked)}. No rank trains on any that it holds out itself.",
                "Split the data in the same way on every rank: give the split a generator or a seed that "
                "does not depend on the rank.",
            )
            return
    yield from passed(kind)


def _share_rows(run: Recording) -> bool:
    """Some rank's own two datasets overlap, whichever parts of them it reads."""
    for own in run.passes:
        trained, held = (
            {
                each.start.dataset: each.dataset.rows
                for each in own
                if each.dataset and each.forwards and each.trains == trains
            }
            for trains in (True, False)
        )
        if any(
            set(one) & set(other)
            for key, one in trained.items()
            for other_key, other in held.items()
            if key != other_key
        ):
            return True
    return False


def _by_datasets(run: Recording, rank: int) -> tuple[set[int], set[int]]:
    passes = [each for each in run.passes[rank] if each.forwards]
    trained, held = (_rows([each for each in passes if each.trains == trains]) for trains in (True, False))
    return trained, held


def _rows(passes: Sequence[Pass]) -> set[int]:
    found: set[int] = set()
    for each in passes:
        rows = each.dataset.rows if each.dataset else ()
        is_stream = each.dataset and each.dataset.is_stream
        found.update(rows if is_stream else (rows[index] for index in each.order if 0 <= index < len(rows)))
    return found


def _by_inputs(run: Recording, rank: int) -> tuple[set[int], set[int]]:
    trained = {row for each in _training_forwards(run, rank) for row in each.rows}
    passes = run.passes[rank]
    held = [
        each
        for each in run.of(notes.Forward, rank)
        if not each.trains and (each.during is None or not passes[each.during].trains)
    ]
    return trained, {row for each in held for row in each.rows}
