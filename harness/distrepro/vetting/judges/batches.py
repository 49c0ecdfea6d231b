"""Do the ranks, and a loader's workers, train on different samples? Are the held-out ones kept apart?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrepro.text import count
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import differ
from distrepro.vetting.recording import Experiments, Pass, Recording

_SEED_BY_RANK = "Add the rank to the seed that draws the batches."
_SHARD = "Shard the data by rank: give the loader a DistributedSampler, or pass it to `accelerator.prepare`."
_FEWEST_LEAKED = 6  # fewer may be samples that the data really holds twice


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    yield from _same_batches(run)
    yield from _worker_duplicates(run, again)
    yield from split_leak(run)


def _training_forwards(run: Recording, rank: int) -> list[notes.Forward]:
    passes = run.passes[rank]
    forwards = [each for each in run.of(notes.Forward, rank) if each.trains and each.inputs is not None]
    return [each for each in forwards if each.during is not None and passes[each.during].trains] or forwards


def has_same_batches(run: Recording) -> bool:
    forwards = list(zip(*(_training_forwards(run, rank) for rank in run.ranks), strict=False))
    return bool(forwards) and not any(differ(each.inputs for each in forward) for forward in forwards)


def _same_batches(run: Recording) -> Iterator[Judgement]:
    forwards = list(zip(*(_training_forwards(run, rank) for rank in run.ranks), strict=False))
    if not forwards or not run.step_count:
        yield from not_checked("no module with weights was called with a tensor in training", "same-batches")
    elif (run.is_model_parallel or run.exchanges) and has_same_batches(run):
        yield from not_checked(
            "the ranks compute parts of one model, and so may share a batch", "same-batches"
        )
    elif not has_same_batches(run):
        yield from passed("same-batches")
    elif not differ(forward[0].inputs for forward in forwards):
        detail = f"All {len(forwards)} forward passes get one and the same input, on every rank."
        yield Finding(
            "same-batches",
            "note",
            forwards[0][0].line,
            detail,
            "That is right only for a benchmark or a test.",
        )
    else:
        during = forwards[0][0].during
        yield Finding(
            "same-batches",
            "mistake",
            forwards[0][0].line if during is None else run.passes[0][during].start.line,
            f"All {len(run.ranks)} ranks get the same inputs in each of {len(forwards)} forward passes, so "
            "they do the work of one.",
            _SEED_BY_RANK if during is None else _SHARD,
        )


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
        if other is None:
            yield from not_checked("batches repeat, but the run with one worker failed", kind)
        elif (_repeats(other)[0] / _repeats(other)[1]) < repeated / total - 0.2:
            yield Finding(
                kind,
                "mistake",
                line,
                f"With {own.start.workers} workers, {repeated} of the first {total} that it gives are "
                "repeats. "
                f"With one, {_repeats(other)[0]} of {_repeats(other)[1]} are.",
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
    return _rows([each for each in passes if each.trains]), _rows(
        [each for each in passes if not each.trains]
    )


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
