"""Whether one step of plain SGD follows the mean of the ranks' gradients."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from distrepro.invariants.exchange import gather, raise_differences
from distrepro.invariants.reading import Reading
from distrepro.invariants.training.buffers import BufferCheck
from distrepro.invariants.training.gradients import weighted_gradients
from distrepro.invariants.training.models import device_of, first_ranks_copy, moved, plain_parameters
from distrepro.invariants.training.observing import Observer
from distrepro.invariants.training.randomness import kept_random_state
from distrepro.invariants.training.replaying import MicroBatch, ReplayedLoss, all_ranks_micro_batches
from distrepro.invariants.values import difference, is_array, snapshot


def assert_step_matches_reference(
    model: Any,
    batches: Sequence[Any],
    loss: Callable[[Any, Any], Any],
    step: Callable[[Any, Any], Mapping[str, Any] | None],
    *,
    accumulate: Literal["mean", "sum"] = "mean",
    rtol: float = 1e-5,
    atol: float = 1e-6,
    group: Any = None,
) -> None:
    """One distributed step follows a mean of means: every rank counts the same, whatever its batches' sizes.

    `batches` are this rank's micro-batches and `loss(model, batch)` their loss. `step(model, optimizer)`
    trains on them, with the plain SGD it is given; it returns the full weights by name if it shards them.
    The reference averages over ranks, and over micro-batches unless `accumulate` is "sum".
    """
    __tracebackhide__ = True
    import torch

    if accumulate not in ("mean", "sum"):
        raise ValueError(f'accumulate must be "mean" or "sum", not {accumulate!r}')
    shares = gather(moved(list(batches), "cpu"), group).values()
    reference = first_ranks_copy(model, group)
    initial = {name: weight.detach() for name, weight in reference.named_parameters()}
    buffers, observer = BufferCheck(model, group), Observer(model)
    with observer.watching():
        returned = step(model, torch.optim.SGD(model.parameters(), lr=1.0))
    observed = observer.take_step(model)
    all_batches = all_ranks_micro_batches(shares, observed.forwards, device_of(reference), group)
    replayed = ReplayedLoss(loss, reference)
    with kept_random_state():
        expected = _mean_gradient(reference, all_batches, len(shares), replayed, accumulate)
    for name, gradient in expected.items():
        expected[name] = initial[name] - gradient
    wanted = snapshot(expected).value

    def error_of(got: Mapping[str, Any]) -> str | None:
        return difference(got, wanted, rtol, atol) or _missed_update(got, expected, initial)

    if not error_of(snapshot(initial).value):
        raise ValueError("the update is too small to tell from no step at all: scale the loss up")
    weights = Reading(returned or dict(plain_parameters(model)))
    weights.require_values("the step's result", group)
    given = {observer.names[weight] for weight in observed.gradients if weight in observer.names}
    given = given.union(*gather(given, group).values())
    left_out = {name: initial[name] for name in expected if given and name not in given}
    error = error_of(weights.snapshot.value) or _untrained(weights.snapshot.value, expected, left_out)
    if error and observer.has_stale_optimizer:
        error = "the optimizer holds the parameters from before sharding: make a new SGD with lr=1 after it"
    elif any(gather(error, group).values()):
        with kept_random_state():
            obstacle = replayed.obstacle(reference, all_batches[0])
        if obstacle:
            raise ValueError(f"this step cannot be judged, since {obstacle}")
    in_buffers = buffers.difference({}, reference)
    raise_differences(
        "the step differs from the single-process reference", gather(error or in_buffers, group)
    )


def _mean_gradient(
    model: Any, batches: Sequence[MicroBatch], ranks: int, loss: ReplayedLoss, accumulate: str
) -> dict[str, Any]:
    import torch

    totals = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    first: dict[str, Any] = {}
    are_alike = len({batch.rank for batch in batches}) in (0, ranks)
    for _, of_rank in itertools.groupby(batches, lambda batch: batch.rank):
        own = list(of_rank)
        shares = [1 / len(own) if accumulate == "mean" else 1.0] * len(own)
        for name, found in weighted_gradients(model, own, loss, shares).items():
            gradient = torch.zeros_like(totals[name]) if found is None else found
            are_alike &= gradient.equal(first.setdefault(name, gradient))
            totals[name] += gradient
    if ranks > 1 and are_alike:
        raise ValueError("all ranks have the same gradient, which hides bugs: give each rank different data")
    return {name: totals.pop(name) / ranks for name in list(totals)}


def _untrained(
    got: Mapping[str, Any], expected: Mapping[str, Any], left_out: Mapping[str, Any]
) -> str | None:
    """A small parameter's whole update may lie within the tolerance."""
    for name, start in left_out.items():
        if not expected[name].equal(start) and not difference(got[name], snapshot(start).value, 0, 0):
            return f"[{name!r}] is not trained: no optimizer was given a gradient for it"
    return None


def _missed_update(
    got: Mapping[str, Any], expected: Mapping[str, Any], initial: Mapping[str, Any]
) -> str | None:
    """Beside the weights a small update lies within any tolerance, so the error is held against it too."""
    import torch

    sized = [
        name
        for name, weight in expected.items()
        if weight.numel() and (weight.is_floating_point() or weight.is_complex())
    ]
    update = max(((expected[name] - initial[name]).abs().max().item() for name in sized), default=0.0)
    for name in sized:
        wanted = expected[name].cpu()
        exact = None if is_array(got[name]) else torch.complex128
        error = (torch.as_tensor(got[name], dtype=exact, device="cpu") - wanted).abs()
        rounding = 2 * torch.finfo(expected[name].dtype).eps * wanted.abs()
        if (error > update / 10 + rounding).any():
            return f"[{name!r}] is off by {error.max().item():.3g}, where the update is at most {update:.3g}"
    return None
