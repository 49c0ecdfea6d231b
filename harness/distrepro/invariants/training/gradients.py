"""Holds the gradients and learning rates that an optimizer was given against those of one process."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrepro.invariants.exchange import gather
from distrepro.invariants.training.models import moved
from distrepro.invariants.training.norms import (
    Tensor,
    clipping_factor,
    norm_of,
    root_mean_square,
    shown_factor,
    tensor_difference,
)
from distrepro.invariants.training.observing import Observation

_JITTERS = 8


@dataclass
class Given:
    """What one step's optimizers were given, by the plain model's names."""

    gradients: dict[str, Tensor] = field(default_factory=dict)  # whole, and after clipping
    clipping: dict[str, float] = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)
    # The rest is of all ranks' tensors that are no parameter of the model, such as flat or master copies.
    other_rates: set[float] = field(default_factory=set)
    other_square: float = 0.0  # the squared norm of their gradients, before clipping
    other_elements: int = 0


def given_in(
    step: Observation, names: Mapping[Tensor, str], weights: Mapping[str, Tensor], group: Any
) -> Given:
    given, square, elements = Given(), 0.0, 0
    for weight, gradient in step.gradients.items():
        gradient = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.to_dense()
        name = names.get(weight, "")
        if name in weights and weights[name].shape == gradient.shape:
            given.gradients[name] = gradient.to(weights[name].device)
            if weight in step.clipping:
                given.clipping[name] = step.clipping[weight]
            if weight in step.rates:
                given.rates[name] = step.rates[weight]
        else:
            square += (norm_of(gradient) / (step.clipping.get(weight) or 1.0)) ** 2
            elements += gradient.numel()
            if weight in step.rates:
                given.other_rates.add(step.rates[weight])
    by_rank = gather((set(given.gradients), square, elements), group).values()
    given.other_square = sum(square for _, square, _ in by_rank)
    given.other_elements = sum(elements for _, _, elements in by_rank)
    # Each rank may step a share of the parameters.
    on_all = set.intersection(*(held for held, _, _ in by_rank))
    own = {name: gradient for name, gradient in given.gradients.items() if name not in on_all}
    for gradients, clipping, rates in gather(
        (moved(own, "cpu"), given.clipping, given.rates), group
    ).values():
        for name, gradient in gradients.items():
            given.gradients.setdefault(name, gradient.to(weights[name].device))
        given.clipping, given.rates = clipping | given.clipping, rates | given.rates
    return given


def rate_difference(given: Given, expected: Mapping[str, float]) -> str | None:
    for name, wanted in expected.items():
        rate = given.rates.get(name)
        if rate is None and given.other_rates and not given.rates:
            # Which copy stands for which parameter is unknown, so any group's rate will do.
            wrong = [
                each for each in given.other_rates if not any(_is_rate(each, x) for x in expected.values())
            ]
            rate = wrong[0] if wrong else None
        if rate is not None and not _is_rate(rate, wanted):
            return f"the learning rate of {name} is {rate:.13g}, expected {wanted:.13g}"
    return None


def _is_rate(got: float, expected: float) -> bool:
    """A long schedule changes its rate by parts in a billion at first, so only rounding is allowed."""
    import numpy

    is_single_precision = any(float(numpy.float32(rate)) == rate != 0 for rate in (got, expected))
    return math.isclose(got, expected, rel_tol=5e-7 if is_single_precision else 1e-12, abs_tol=1e-18)


@dataclass(frozen=True)
class ExpectedGradients:
    gradients: Mapping[str, Tensor | None]  # before clipping
    max_norm: float | None
    tolerance: float
    noise: Mapping[str, float] = field(default_factory=dict)  # the norm of the error that rounding can make

    @property
    def norm(self) -> float:
        return math.hypot(*(norm_of(each) for each in self.gradients.values() if each is not None))

    @property
    def clipping(self) -> float:
        return clipping_factor(self.norm, self.max_norm) if self.max_norm else 1.0

    def difference(self, given: Given) -> str | None:
        """Each parameter is judged by itself, however small its gradient is beside the others."""
        unseen_clipping = 1.0 if given.clipping else self.clipping
        for name, gradient in given.gradients.items():
            if not math.isfinite(norm_of(gradient)):
                return f"the gradient of {name} is not finite"
            factor = given.clipping.get(name, unseen_clipping)
            wanted = self.gradients[name]
            wanted = gradient * 0 if wanted is None else wanted if factor == 1 else wanted * factor
            allowed = max(self.tolerance * norm_of(wanted), self.noise.get(name, 0.0) * factor)
            if not norm_of(gradient - wanted) <= allowed:
                found = tensor_difference(gradient, wanted, self.tolerance)
                return f"the gradient of {name} {found}" + (" after clipping" if unseen_clipping < 1 else "")
        return self._clipping_difference(given) if given.clipping else None

    def _clipping_difference(self, given: Given) -> str | None:
        norms = {name: norm_of(each) for name, each in self.gradients.items() if each is not None}
        for name, gradient in given.gradients.items():
            if factor := given.clipping.get(name, 1.0):
                norms[name] = norm_of(gradient) / factor
        wanted = clipping_factor(math.hypot(*norms.values()), self.max_norm)
        for name in given.gradients:
            factor = given.clipping.get(name, 1.0)
            if norms.get(name) and not math.isclose(factor, wanted, rel_tol=self.tolerance):
                return (
                    f"clipping multiplies the gradient of {name} by {shown_factor(factor)}, "
                    f"expected {shown_factor(wanted)} with max_grad_norm={self.max_norm}"
                )
        return None

    def factor_of_others(self, given: Given, names: Sequence[str]) -> float:
        """How large the gradients of the other tensors are, against those of these parameters."""
        gradients = [gradient for name in names if (gradient := self.gradients[name]) is not None]
        copies = given.other_elements // max(sum(gradient.numel() for gradient in gradients), 1)
        norm = math.hypot(*map(norm_of, gradients))
        return math.sqrt(given.other_square / copies) / norm if copies and norm else math.nan


def weighted_gradients(
    model: Any, batches: Sequence[Any], loss: Callable[[Any, Any], Any], shares: Sequence[float]
) -> dict[str, Tensor | None]:
    """The gradient of the sum of each batch's loss times its share."""
    for batch, share in zip(batches, shares, strict=True):
        if share and (value := loss(model, batch)).requires_grad:
            (value * share).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    return {name: None if gradient is None else gradient.to_dense() for name, gradient in gradients.items()}


def rounding_noise(
    model: Any,
    find_gradients: Callable[[float], Mapping[str, Tensor | None]],
    exact: Mapping[str, Tensor | None],
    epsilon: float,
) -> dict[str, float]:
    """How far each gradient can move by rounding. `find_gradients(scale)` scales the loss.

    It is found again with the weights jittered in their last bit, which makes every operation round anew.
    """
    import torch

    gradients = {name: gradient for name, gradient in exact.items() if gradient is not None}
    weights = [
        (each.detach(), each.detach().clone()) for each in model.parameters() if each.is_floating_point()
    ]
    generator = torch.Generator().manual_seed(0)
    spread = dict.fromkeys(gradients, 0.0)
    for number in range(_JITTERS):
        for weight, original in weights:
            jitter = torch.empty(weight.shape, dtype=torch.float64).uniform_(-1, 1, generator=generator)
            weight.copy_(original * (1 + epsilon * jitter.to(weight.device)))
        scale = 0.55 + 0.05 * number
        for name, gradient in find_gradients(scale).items():
            if gradient is not None and name in gradients:
                apart = norm_of(gradient.to(gradients[name].dtype) / scale - gradients[name])
                spread[name] = max(spread[name], apart)
    for weight, original in weights:
        weight.copy_(original)
    largest = max(map(root_mean_square, gradients.values()), default=0.0)
    noise = {}
    for name, gradient in gradients.items():
        norm = norm_of(gradient)
        # In half precision a wide margin would hide real faults, so only a gradient of pure noise gets one.
        margin = 2 if epsilon > 1e-4 and spread[name] < norm / 2 else 8
        floor = 0.0 if norm else epsilon * largest * math.sqrt(gradient.numel())  # a zero may be chance
        noise[name] = margin * max(spread[name], floor)
    return noise
