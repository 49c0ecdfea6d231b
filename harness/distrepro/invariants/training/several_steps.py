"""Whether several steps of distributed training equal one process on all the data."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from distrepro.invariants.exchange import gather, raise_differences
from distrepro.invariants.training.comparison import Comparison, Fault, Recipe
from distrepro.invariants.training.models import device_of, first_ranks_copy, is_wrapper, moved
from distrepro.invariants.training.observing import Observer
from distrepro.invariants.training.randomness import kept_random_state
from distrepro.invariants.training.replaying import COMMUNICATES, all_ranks_micro_batches
from distrepro.invariants.values import difference, snapshot


def assert_training_matches_reference(
    model: Any,
    batches: Sequence[list[Any]],
    loss: Callable[[Any, Any], Any],
    train: Callable[[Any], Iterator[Any]],
    *,
    optimizer: Callable[[Any], Any],
    size: Callable[[Any], float] | None = None,
    max_grad_norm: float | None = None,
    dtype: Any = None,
    tolerance: float | None = None,
    group: Any = None,
) -> None:
    """After every step, distributed training has the gradients, rates and weights of one process on all data.

    `batches` has a list of this rank's micro-batches for each step. `train(model)` wraps or shards the plain
    model, and after each step yields the model, the engine, or the full weights by name.

    The rest describes the one process. `loss(model, batch)` is a mean over the rows or tokens that
    `size(batch)` counts, and `optimizer(model)` returns an optimizer, or an optimizer and a scheduler.
    It computes in `dtype`. `tolerance` is a share of the norm of each parameter's gradient and update.
    """
    __tracebackhide__ = True
    _require_plain(model)
    steps = _all_ranks_steps(batches, group)
    start = first_ranks_copy(model, group)
    starts_apart = not all(
        own.equal(first) for own, first in zip(model.parameters(), start.parameters(), strict=True)
    )
    recipe = Recipe(start, optimizer, loss, size, dtype, max_grad_norm, tolerance)
    comparison, observer = Comparison(recipe, model, group), Observer(model)
    with contextlib.closing(_started(train, model)) as run:
        for number, shares in enumerate(steps, 1):
            with observer.watching():
                trained = next(run, None)
            if any(gather(trained is None, group).values()):
                raise ValueError(f"train yielded no model after step {number} of {len(steps)}")
            step = observer.take_step(trained)
            batches_of_step = all_ranks_micro_batches(shares, step.forwards, device_of(start), group)
            with kept_random_state():
                fault = comparison.fault_in_step(trained, batches_of_step, step, observer.names)
            if fault:
                _fail(number, _with_known_causes(fault, model, observer, starts_apart), group)
        if any(gather(any(True for _ in run), group).values()):
            raise ValueError(f"train yielded more often than once for each of the {len(steps)} steps")
    for blind_spot in filter(None, gather(comparison.blind_spot(), group).values()):
        raise ValueError(blind_spot)


def _with_known_causes(fault: Fault, model: Any, observer: Observer, starts_apart: bool) -> Fault:
    import torch

    causes = list(fault.causes)
    if observer.has_stale_optimizer:
        causes.append("the optimizer holds the parameters from before sharding: make it afterwards")
    if starts_apart:
        causes.append("the ranks' models began with different weights")
    is_synchronised = any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules())
    return Fault(fault.difference, causes, COMMUNICATES if is_synchronised else fault.obstacle)


def _fail(step: int, fault: Fault, group: Any) -> None:
    """A cause that one rank sees bears on them all."""
    __tracebackhide__ = True
    faults = gather(fault, group)
    for obstacle in filter(None, (each.obstacle for each in faults.values())):
        found = next(each.difference for each in faults.values() if each.difference)
        raise ValueError(f"this training cannot be judged, since {obstacle}. In step {step}, {found}")
    causes = dict.fromkeys(cause for each in faults.values() for cause in each.causes)
    raise_differences(
        f"after step {step}, training differs from one process on all the data",
        {rank: each.difference and "; ".join([each.difference, *causes]) for rank, each in faults.items()},
    )


def _require_plain(model: Any) -> None:
    is_sharded = any(hasattr(each, "full_tensor") or hasattr(each, "ds_id") for each in model.parameters())
    if is_sharded or is_wrapper(model):
        raise ValueError("one process needs the plain model: wrap or shard it inside train")


def _started(train: Callable[[Any], Any], model: Any) -> Generator[Any, None, None]:
    run = train(model)
    if not isinstance(run, Generator):
        raise TypeError("train must be a generator, which yields the model after each step")
    return run


def _all_ranks_steps(batches: Sequence[list[Any]], group: Any) -> list[tuple[list[Any], ...]]:
    """For each step, every rank's micro-batches."""
    own = list(batches)
    if not all(isinstance(step, list) for step in own):
        raise TypeError("batches must have a list of micro-batches for each step, as in [[first], [second]]")
    first, *others = shares = list(gather(moved(own, "cpu"), group).values())
    if not first or any(len(share) != len(first) for share in others):
        counts = [len(share) for share in shares]
        raise ValueError(f"every rank needs the same number of steps, and at least one: they have {counts}")
    if others and not any(difference(snapshot(share).value, snapshot(first).value, 0, 0) for share in others):
        raise ValueError(
            "all ranks have the same data, which hides bugs: give each rank different data. "
            "Where ranks share data on purpose, pass the data-parallel ones as group"
        )
    return list(zip(*shares, strict=True))
