"""accelerate's prepared loaders, and resuming them.

A job runs for a few epochs. What the ranks get together must be what one process would get, but for padding
at an epoch's end, which may be any samples. Then a second job is stopped at each position in turn, and a
third takes over from it: that one must go on as the unbroken job did.
"""

import functools
import importlib.metadata
from typing import Any

import torch

from distrepro.hunting.example import Complaint, Example, Hunt, Option
from distrepro.invariants.training.reference import Reference
from distrepro.invariants.values import difference
from distrepro_hunts.accelerate.data import LoaderSpec
from distrepro_hunts.accelerate.job import Epoch, Job, Step, loss_of, new_model, new_optimizer, restarted

OPTIONS = {
    "ranks": Option(2, 3),
    # The data: `steps` batches of `batch_size` for each rank, and `leftover` samples more.
    "dataset": Option("map", "stream", "sized stream", chance=0.35),
    "steps": Option(3, 0, 1, 2, 5, chance=0.2, usual=[2, 5]),
    "batch_size": Option(2, 1, 3, chance=0.2, usual=[1, 3]),
    "leftover": Option(0, 1, 2, 3, 5, chance=0.55, usual=[1, 2, 3, 5]),
    "item": Option("number", "dict", "tuple", chance=0.15, usual=["dict", "tuple"]),
    "dataset_state": Option(False, True, chance=0.2),  # it has a state_dict, which differs by rank
    # The script's own loader.
    "order": Option(
        "sequential", "shuffle", "generator", "by epoch", "subset", chance=0.4, usual=["shuffle"]
    ),
    "batching": Option("batch_size", "batch_sampler", "own batch sampler", "as sampler", "ragged"),
    "drop_last": Option(False, True, chance=0.2, usual=[True]),
    "num_workers": Option(0, 1, 2, chance=0.02),  # they take ten times as long
    "persistent_workers": Option(False, True),
    "seed_by_rank": Option(False, True, chance=0.2),
    # DataLoaderConfiguration.
    "split_batches": Option(False, True, chance=0.35),
    "dispatch_batches": Option(None, True, False, chance=0.4),
    "even_batches": Option(True, False, chance=0.35),
    "use_seedable_sampler": Option(False, True),
    "data_seed": Option(None, 7),
    "non_blocking": Option(False, True, chance=0.1),
    "use_stateful_dataloader": Option(False, True),
    # The loop, and what it reads.
    "set_epoch": Option(None, "loader", "loader that skips"),
    "evaluation": Option(
        None, "whole", "left early", chance=0.15, usual=["whole"]
    ),  # of another loader, after a first step
    "len": Option(False, True, chance=0.4, usual=[True]),
    "totals": Option(False, True, chance=0.1),  # total_batch_size and total_dataset_length
    "gather_for_metrics": Option(None, "batch", "objects", usual=["batch"]),
    "accumulation_steps": Option(1, 2, 3, usual=[2, 3]),
    "sync_with_dataloader": Option(True, False),
    "sync_each_batch": Option(False, True),
    "model": Option(False, True, chance=0.15, usual=[True]),
    # Resuming. "inside" stands for every position between an epoch's first and last batch.
    "resume": Option(None, "skip", "state_dict", "save_state", chance=0.7),
    "stop": Option("inside", "last batch", "between epochs", chance=0.3),
    "stop_epoch": Option(0, 1, 2, chance=0.35),
    "repeated": Option(False, True),  # it skips in two calls, or is saved and loaded again a step later
    # split_between_processes.
    "split_input": Option(None, "list", "tuple", "tensor", "matrix", "dict", chance=0.1),
    "apply_padding": Option(False, True, chance=0.5),
}
PRELOAD = ["torchdata.stateful_dataloader", "torch._dynamo", "safetensors.torch"]

_ENOUGH_TO_DIFFER = 10  # samples, for two shuffles not to be equal by chance
_ROUNDING = 1e-5  # of weights near 1, whose updates are a thousand times that


def warm_up() -> None:
    # For each stateful loader, accelerate reads torchdata's metadata five times: a third of the time.
    for reader in ("metadata", "version"):
        setattr(importlib.metadata, reader, functools.cache(getattr(importlib.metadata, reader)))


def run(example: Example) -> None:
    spec = LoaderSpec(example)
    job = Job(example, spec)
    epochs = [job.run(epoch) for epoch in range(2 + (example["stop_epoch"] if spec.resume else 0))]
    for index, epoch in enumerate(epochs):
        _check_samples(spec, epoch, spec.known_order(job.number_of(index)))
        _check_lengths(epoch, "len(loader)")
        _check_readers(spec, epoch)
    _check_shuffling(job, epochs)
    if job.accumulates:
        _check_accumulation(job, epochs)
    if not spec.is_ragged and example["totals"]:
        _check_totals(spec, job.loader)
    if spec.resume:
        _check_resuming(job, epochs)
    if example["split_input"]:
        _check_splitting(job)


def _check_samples(spec: LoaderSpec, epoch: Epoch, order: list[int] | None) -> None:
    ids, kept = epoch.ids, len(set(epoch.ids))
    # With drop_last, whole batches that do not go round may be dropped too.
    sizes = (spec.step_size, spec.batch_size) if spec.drops_last else (1,)
    allowed = {spec.samples - spec.samples % size for size in sizes}
    is_complete = kept in allowed and max(ids) < spec.samples
    assert is_complete, Complaint(
        "an epoch has the wrong samples", f"{ids}, expected {min(allowed)} of {spec.samples}"
    )
    padding = -kept % spec.step_size if spec.is_even else 0
    repeats = len(set(ids[:kept])) < kept or len(ids) - kept > padding
    assert not repeats, Complaint(
        "an epoch repeats samples", f"{ids}, where {padding} at the end may be padding"
    )
    assert not order or ids[:kept] == order[:kept], Complaint(
        "an epoch has the wrong order", f"{ids}, expected {order}"
    )
    if spec.is_even:
        assert all(each == epoch.sizes[0] for each in epoch.sizes), Complaint(
            "uneven batches", f"{epoch.sizes}"
        )
    if not spec.is_ragged:
        found = {size for each in epoch.sizes for size in each[:-1]}
        assert found <= {spec.step_size // spec.ranks}, Complaint(
            "batches have the wrong size", f"{epoch.sizes}"
        )


def _check_lengths(epoch: Epoch, name: str) -> None:
    counts = [len(steps) for steps in epoch.steps]
    assert None in epoch.lengths or epoch.lengths == counts, Complaint(
        f"{name} is wrong", f"by rank it is {epoch.lengths}, and {counts} batches came"
    )


def _check_readers(spec: LoaderSpec, epoch: Epoch) -> None:
    # Where each rank reads a stream without a length, the docs leave the padding to the script.
    may_stay_padded = spec.dataset == "stream" and not spec.dispatches
    for steps in epoch.steps:
        ends = [step.end_of_dataloader for step in steps]
        assert ends == [step is steps[-1] for step in steps], Complaint(
            "end_of_dataloader is wrong", f"by batch, {ends}"
        )
        gathered = _gathered(steps)
        assert gathered in (None, epoch.unpadded) or (may_stay_padded and gathered == epoch.samples), (
            Complaint("gather_for_metrics is wrong", f"it gave {gathered}, expected {epoch.unpadded}")
        )


def _check_shuffling(job: Job, epochs: list[Epoch]) -> None:
    spec, first = job.spec, epochs[0].ids
    if spec.known_order(0) or len(set(first)) < _ENOUGH_TO_DIFFER:
        return
    assert len({tuple(epoch.ids) for epoch in epochs}) == len(epochs), Complaint(
        "two epochs have one order", f"{first}"
    )
    if spec.order == "shuffle" and not spec.resume:
        other = Job(job.example, spec, seed=100).run(0).ids
        if spec.is_seedable and job.example["data_seed"] is not None:
            assert other == first, Complaint(
                "data_seed does not decide the order", f"{first}, and then {other}"
            )
        else:
            assert other != first, Complaint(
                "the order does not depend on torch's seed", f"it is always {first}"
            )


def _check_accumulation(job: Job, epochs: list[Epoch]) -> None:
    for rank in range(job.spec.ranks):
        expected, pending = [], 0
        for steps in (epoch.steps[rank] for epoch in epochs):
            for step in steps:
                pending = 0 if job.ends_window and step is steps[-1] else (pending + 1) % job.window
                expected.append(pending == 0)
        got = [step.sync_gradients for epoch in epochs for step in epoch.steps[rank]]
        assert got == expected, Complaint(
            "sync_gradients is wrong", f"by batch it is {got}, expected {expected}"
        )
    if job.model:
        _check_weights(job, [steps for epoch in epochs for steps in zip(*epoch.steps, strict=True)])


def _check_weights(job: Job, rounds: list[tuple[Step, ...]]) -> None:
    # As documented, the schedule moves once for each rank unless batches are split.
    reference = Reference(
        new_model(), lambda model: new_optimizer(model, 1 if job.spec.splits else job.spec.ranks)
    )
    window: list[list[int]] = []
    for steps in rounds:
        window += [step.samples for step in steps]
        if steps[0].sync_gradients:
            # `backward` divides by the full number of steps, even in an epoch's short last window.
            share = len(window) / (job.window * len(steps))
            reference.step(
                [(each, share) for each in window], lambda m, batch: loss_of(m, batch[0]) * batch[1]
            )
            window = []
        weights = steps[job.example.rank].weights or {}
        found = reference.difference({name: torch.tensor(values) for name, values in weights.items()})
        assert not found, Complaint(
            "the weights differ from one process's", f"after step {reference.steps}, {found}"
        )


def _check_totals(spec: LoaderSpec, loader: Any) -> None:
    size = loader.total_batch_size
    assert size == spec.step_size, Complaint(
        "total_batch_size is wrong", f"{size}, expected {spec.step_size}"
    )
    if spec.dataset != "stream":
        rows = loader.total_dataset_length
        assert rows == spec.rows, Complaint("total_dataset_length is wrong", f"{rows}, expected {spec.rows}")


def _check_resuming(unbroken: Job, epochs: list[Epoch]) -> None:
    example, spec = unbroken.example, unbroken.spec
    stop, epoch = example["stop"], example["stop_epoch"]
    counts = [len(steps) for steps in epochs[epoch].steps]
    # Ranks stop together, so an epoch in which their numbers of batches differ has no last batch.
    last = counts[:1] if len(set(counts)) == 1 else []
    for done in {"inside": range(1, min(counts)), "last batch": last, "between epochs": [0]}[stop]:
        # Gradients are not saved, so a script with a model stops only where it has just stepped.
        before = [step for each in epochs[:epoch] for step in each.steps[0]] + epochs[epoch].steps[0][:done]
        if unbroken.model and before and not before[-1].sync_gradients:
            continue
        job = Job(example, spec)
        for earlier in range(epoch):
            list(job.steps(job.loader_for(earlier)))
        if spec.resume == "skip":
            skips = [done // 2, done - done // 2] if example["repeated"] else [done]
            rest = [job.run(epoch, skips), job.run(epoch + 1)]
        else:
            rest = restarted(job, epoch, done, min(counts))
        where = f"after {done} batches of epoch {epoch}"
        _check_goes_on("the resumed epoch", rest[0], epochs[epoch], done, where)
        _check_goes_on("the epoch after a resume", rest[1], epochs[epoch + 1], 0, where)
        if not spec.is_stateful:
            _check_lengths(rest[0], "len() after skip_first_batches")


def _check_goes_on(name: str, got: Epoch, whole: Epoch, done: int, where: str) -> None:
    """`got` must be what is left of `whole` after `done` batches."""
    expected = whole.after(done)
    padding = len(whole.samples) - len(whole.unpadded)
    unpadded = expected.samples[: max(0, len(expected.samples) - padding)]
    assert (got.samples[: len(unpadded)], got.sizes) == (unpadded, expected.sizes), Complaint(
        f"{name} has other samples", f"{where}, {got.samples}, expected {expected.samples}"
    )
    for own, theirs in zip(got.steps, expected.steps, strict=True):
        assert _gathered(own) in (_gathered(theirs), unpadded), Complaint(
            f"gather_for_metrics is wrong in {name}", f"{where}, {_gathered(own)}, expected {unpadded}"
        )
        for reader in ("end_of_dataloader", "sync_gradients"):
            found, wanted = ([getattr(step, reader) for step in steps] for steps in (own, theirs))
            assert found == wanted, Complaint(
                f"{name} has other {reader}", f"{where}, {found}, expected {wanted}"
            )
        if not padding:  # other padding gives other weights
            # A new DDP orders its buckets anew, so three ranks' sums may round differently.
            found, wanted = ([step.weights for step in steps] for steps in (own, theirs))
            apart = difference(found, wanted, rtol=0, atol=_ROUNDING)
            assert not apart, Complaint(f"{name} has other weights", f"{where}, {apart}")


def _check_splitting(job: Job) -> None:
    form, pads, items = (
        job.example["split_input"],
        job.example["apply_padding"],
        list(range(job.spec.samples)),
    )
    column = torch.tensor(items)
    forms = {
        "list": items[:],
        "tuple": tuple(items),
        "tensor": column,
        "matrix": column[:, None].repeat(1, 2),
    }
    inputs = {"first": items[:], "second": column} if form == "dict" else forms[form]
    size, extra = divmod(len(items), job.spec.ranks)
    start = job.example.rank * size + min(job.example.rank, extra)
    expected = items[start : start + size + (job.example.rank < extra)]
    expected += items[-1:] * (size + bool(extra) - len(expected)) * pads
    for call in ("is wrong", "changes its input"):
        with job.accelerator.split_between_processes(inputs, apply_padding=pads) as part:
            for values in part.values() if form == "dict" else [part]:
                got = [int(value[-1] if form == "matrix" else value) for value in values]
                assert got == expected, Complaint(
                    f"split_between_processes {call}", f"it gave {got}, expected {expected}"
                )


def _gathered(steps: list[Step]) -> list[int] | None:
    if not steps or steps[0].gather_for_metrics is None:
        return None
    return [sample for step in steps for sample in step.gather_for_metrics or []]


HUNT = Hunt(
    package="accelerate", requires=["torchdata"], options=OPTIONS, run=run, preload=PRELOAD, warm_up=warm_up
)
