"""Does an epoch give each sample to one rank, and in a new order?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrepro.grouping import grouped
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges import splits
from distrepro.vetting.judges.batches import has_same_batches
from distrepro.vetting.judges.common import differ, is_near, is_one_dataset, on_one_rank, why_not
from distrepro.vetting.recording import Experiments, Pass, Recording

_OF_SHARDS = ("sharded-twice", "shards-overlap")


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    passes = run.shared_passes(trains=True) or _dispatched(run)
    loaders = grouped(passes, lambda parts: parts[0].start.line)
    if not loaders:
        yield from not_checked("the ranks did not all train from a DataLoader", *_OF_SHARDS, "no-set-epoch")
    # An evaluation that computes gradients seems to train, but all of it lies between two steps.
    stepping = [epochs for epochs in loaders.values() if any(parts[0].spans_steps for parts in epochs)]
    for epochs in stepping or loaders.values():
        # Each fold of a cross-validation has an optimizer of its own, and may well have the same order.
        own = next((parts[0].optimizers for parts in epochs if parts[0].optimizers), set())
        whole = [parts[0] for parts in epochs if parts[0].optimizers & own and not parts[0].is_peek]
        yield from _order(run, again, whole)
        if run.is_model_parallel:
            yield from not_checked(
                "the ranks compute parts of one model, and so may share samples", *_OF_SHARDS
            )
        elif not all(each.dataset and each.dataset.rows for each in epochs[0]):
            problem = next((each.dataset.problem for each in epochs[0] if each.dataset), "")
            yield from not_checked(
                f"the dataset could not be read: {problem or 'there are too many'}", *_OF_SHARDS
            )
        else:
            yield from _coverage(run, again, epochs[0])
            yield from _overlap(run, again, epochs[0])


def _dispatched(run: Recording) -> list[tuple[Pass, ...]]:
    """Rank 0 may read the data for all, as it does with a stream under accelerate and `Trainer`."""
    others = (each for own in run.passes[1:] for each in own if each.trains)
    if any(others) or not run.steps(0):
        return []
    return [(each,) for each in run.passes[0] if each.trains and each.forwards]


def _order(run: Recording, again: Experiments, epochs: Sequence[Pass]) -> Iterator[Judgement]:
    kind = "no-set-epoch"
    orders = [_opening(each) for each in epochs]
    if len(epochs) < 2:
        yield from not_checked("the run did not reach a second epoch", kind)
    elif differ(order for order in orders if order):
        yield from passed(kind)
    elif not (first := epochs[0]).dataset or first.dataset.problem or sum(map(bool, orders)) < 2:
        yield from not_checked("the loader's order could not be read", kind)
    elif not first.dataset.has_set_epoch:
        yield from passed(kind)
    elif (follows := _follows_epoch(run, again, first)) is None:
        yield from not_checked("the epochs have one order, but we could not try `set_epoch`", kind)
    elif follows:
        yield Finding(
            kind,
            "mistake",
            first.start.sampler_line,
            f"The {sum(map(bool, orders))} epochs that were read have the same order, so each rank gets the "
            "same batches every time. When we call `set_epoch`, the order changes.",
            "Call `set_epoch(epoch)` on the sampler, or on a streaming dataset, at the start of each epoch.",
        )
    else:
        yield from passed(kind)


def _follows_epoch(run: Recording, again: Experiments, like: Pass) -> bool | None:
    plan = replace(run.plan, steps=run.steps_before(like) + 1, tries_set_epoch=True)
    passes = again(plan, "running it with a call of `set_epoch`").passes[0]
    dataset = next((each.dataset for each in passes if each.start == like.start), None)
    return dataset.follows_epoch if dataset and not dataset.problem else None


def _opening(own: Pass) -> object:
    is_stream = own.dataset and own.dataset.is_stream
    return own.batches[0].content if is_stream else own.order


def _alone(run: Recording, again: Experiments, like: Pass) -> tuple[Pass | None, str]:
    one = on_one_rank(run, again)
    found = (each for each in one.passes[0] if each.trains and each.start.line == like.start.line)
    return next((each for each in found if each.samples), None), f"on one rank {why_not(one)}"


def _coverage(run: Recording, again: Experiments, parts: Sequence[Pass]) -> Iterator[Judgement]:
    kind, ranks, dataset = "sharded-twice", len(run.ranks), parts[0].dataset
    assert dataset
    counts = [each.samples for each in parts if each.samples is not None]
    if len(counts) < len(parts):
        yield from not_checked("an epoch is too long to read to its end", kind)
        return
    read = sum(counts) if is_one_dataset(parts) else counts[0]
    if not dataset.is_stream and read > 0.75 * (dataset.size or 0):
        yield from passed(kind)
        return
    alone, problem = _alone(run, again, parts[0])
    if not alone:
        yield from not_checked(problem, kind)
    elif (whole := alone.samples or 0) * 0.75 > sum(counts) and is_near(sum(counts) * ranks, whole, 0.4):
        yield Finding(
            kind,
            "mistake",
            parts[0].start.line,
            f"The {ranks} ranks together read {sum(counts):,} samples in an epoch, but one rank alone reads "
            f"{whole:,}.",
            "Shard the data once. `accelerator.prepare`, `Trainer` and a DistributedSampler each do it, so "
            "give them data that is not yet split by rank.",
        )
    else:
        yield from passed(kind)


def _identities(own: Pass, by_index: bool) -> Sequence[int]:
    return own.order if by_index else own.rows


def _overlap(run: Recording, again: Experiments, parts: Sequence[Pass]) -> Iterator[Judgement]:
    kind, ranks, first = "shards-overlap", len(parts), parts[0]
    by_index = is_one_dataset(parts)
    shards = [_identities(each, by_index) for each in parts]
    if ranks == 1 or has_same_batches(run) or not all(shards):
        yield from not_checked("the ranks have no shards to compare", kind)
        return
    total, distinct = sum(len(set(each)) for each in shards), len(set().union(*shards))
    batch = (
        len(first.indices[0])
        if first.indices
        else max((len(each.rows) for each in first.forwards), default=1)
    )
    padding = min(ranks * batch, total // 2) if first.indices is None else _padding(parts)
    if total - distinct <= max(padding, total // 50):
        yield from passed(kind)
        return
    if any(isinstance(each, Finding) for each in splits.judge(run, again)):
        yield from not_checked("the ranks' splits differ, which comes first", kind)
        return
    if not differ(shards) and first.is_sliced:
        yield from not_checked("each rank takes its part of a batch after loading it", kind)
        return
    alone, problem = _alone(run, again, first)
    own = _identities(alone, by_index) if alone and alone.dataset else ()
    if not own:
        yield from not_checked(f"ranks share samples, and {problem}", kind)
    elif len(set(own)) < 0.95 * len(own):  # drawn with replacement, or repeated on purpose
        yield from passed(kind)
    elif is_near(len(set(shards[0])), distinct, 0.1) and _reads_as_much(first, alone or first):
        detail = f"Each rank reads all {distinct:,} samples, so an epoch is {ranks} passes over the data."
        remedy = "Unless that is meant, shard the data by rank, for example with a DistributedSampler."
        yield Finding(kind, "warning", first.start.line, detail, remedy)
    else:
        yield Finding(
            kind,
            "mistake",
            first.start.sampler_line,
            f"The ranks read {total:,} samples in an epoch, of which only {distinct:,} are different. One "
            f"rank alone reads {len(own):,}, and {len(set(own)):,} are different.",
            "Shuffle with the same seed on every rank, so that the ranks divide one and the same order.",
        )


def _reads_as_much(own: Pass, other: Pass) -> bool:
    return (own.samples or 0) > 0.9 * (other.samples or 0)


def _padding(parts: Sequence[Pass]) -> int:
    """The samples of the last batches that come earlier too."""
    earlier = {index for each in parts for batch in (each.indices or ())[:-1] for index in batch}
    last = [index for each in parts for index in (each.indices or [()])[-1]]
    return len(last) - len(set(last) - earlier)
