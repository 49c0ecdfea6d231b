"""Whether one step of plain SGD follows the mean of the ranks' gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from distrepro.invariants.exchange import gather, raise_differences
from distrepro.invariants.models import device_of, first_ranks_copy, moved, stale_optimizers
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
    expected = _mean_gradient(reference, shares, loss, accumulate)
    for name, gradient in expected.items():
        expected[name] = initial[name] - gradient
    wanted = snapshot(expected).value

    def error_of(weights: Mapping[str, Any]) -> str | None:
        got = snapshot(weights).value
        return difference(got, wanted, rtol, atol) or _missed_update(got, expected, initial)

    if not error_of(initial):
        raise ValueError("the update is too small to tell from no step at all: scale the loss up")
    with stale_optimizers(model) as stale:
        weights = step(model, torch.optim.SGD(model.parameters(), lr=1.0)) or dict(model.named_parameters())
    error = error_of(weights)
    if error and stale:
        error = "the optimizer holds the parameters from before sharding: make a new SGD with lr=1 after it"
    raise_differences("the step differs from the single-process reference", gather(error, group))


def _mean_gradient(
    model: Any, shares: Iterable[Sequence[Any]], loss: Callable[[Any, Any], Any], accumulate: str
) -> dict[str, Any]:
    import torch

    totals = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    first: dict[str, Any] = {}
    ranks, are_alike = 0, True
    for share in shares:
        model.zero_grad()
        for batch in share:
            share_of_step = 1 / len(share) if accumulate == "mean" else 1
            (loss(model, moved(batch, device_of(model))) * share_of_step).backward()
        for name, weight in model.named_parameters():
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            are_alike &= gradient.equal(first.setdefault(name, gradient))
            totals[name] += gradient
        ranks += 1
    model.zero_grad()
    if ranks > 1 and are_alike:
        raise ValueError("all ranks have the same gradient, which hides bugs: give each rank different data")
    return {name: totals.pop(name) / ranks for name in list(totals)}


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
