"""Keeps one process in step with the training under test, and says where and why the two part."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from distrepro.invariants.exchange import gather
from distrepro.invariants.training.buffers import BufferCheck
from distrepro.invariants.training.gradients import (
    ExpectedGradients,
    Given,
    given_in,
    rate_difference,
    rounding_noise,
    weighted_gradients,
)
from distrepro.invariants.training.models import fingerprint, full_weights, is_engine, plain_parameters
from distrepro.invariants.training.norms import TOLERANCE, Tensor, norm_of, shown_factor, usual_tolerance
from distrepro.invariants.training.observing import Observation, learning_rates
from distrepro.invariants.training.reference import Reference
from distrepro.invariants.training.replaying import MicroBatch, ReplayedLoss
from distrepro.invariants.training.sizes import is_empty, sizes_of, terms_of

_MEAN_OF_MEANS = "it matches a mean of means, blind to the batches' sizes"
_TOO_NOISY = "rounding alone changes this model's gradient too much: use more data, or a higher precision"
_MOST_NOISE = 0.01  # of the norm of the whole gradient
_MOST_NOISE_IN_HALF_PRECISION = 0.3


@dataclass(frozen=True)
class Recipe:
    """How the one process trains. Its steps are added as the ranks take them."""

    model: Any
    optimizer: Callable[[Any], Any]
    loss: Callable[[Any, Any], Any]
    size: Callable[[Any], float] | None
    dtype: Any
    max_grad_norm: float | None
    tolerance: float | None
    steps: list[list[MicroBatch]] = field(default_factory=list)
    sizes: list[list[float]] = field(default_factory=list)
    unused: Literal["skip", "zero"] = "skip"
    measures_noise: bool = False

    def trained(self) -> Reference:
        """A new process that has taken all the steps by its own gradients."""
        reference = Reference(
            self.model,
            self.optimizer,
            dtype=self.dtype,
            max_grad_norm=self.max_grad_norm,
            measures_noise=self.measures_noise,
        )
        for batches, sizes in zip(self.steps, self.sizes, strict=True):
            reference.step(batches, ReplayedLoss(self.loss, reference.computing), sizes, unused=self.unused)
        return reference


@dataclass(frozen=True)
class Fault:
    """A step that differs on at least one rank."""

    difference: str | None  # on this rank
    causes: list[str]
    obstacle: str | None = None  # why sound training might differ too


class Comparison:
    """All ranks take the same turns here.

    A step is judged in two halves. What the optimizer was given is held against the one process's gradients
    and rates. The one process then steps by those same gradients, so that rounding cannot grow between the
    two, and the weights are compared. A parameter whose gradient was not seen is judged by its weights alone.
    """

    _reference: Reference
    _loss: ReplayedLoss  # that of the last step

    def __init__(self, recipe: Recipe, model: Any, group: Any) -> None:
        self._recipe, self._group = recipe, group
        self._buffers = BufferCheck(model, group)
        self._readings: dict[str, Mapping[str, Tensor]] = {}  # the finest first, by a difference's opening
        self._has_masters = self._has_unused = self._is_too_noisy = False
        self._unseen: set[str] = set()  # the parameters that have had a gradient which was not seen
        self._why_factor_is_hidden: list[str | None] = []  # for each step
        self._weight_tolerance = TOLERANCE

    def fault_in_step(
        self, trained: Any, batches: list[MicroBatch], step: Observation, names: Mapping[Tensor, str]
    ) -> Fault | None:
        if not self._recipe.steps:
            self._start(trained)
        self._readings = {}  # so that no copy is held while the reference steps
        expected = self._find_gradients(batches)
        given = given_in(step, names, self._reference.weights, self._group)
        step.gradients.clear()
        cause, expected = self._given_difference(given, expected)
        if self._on_any_rank(cause) and not self._on_all_ranks(self._takes_gradients_as_given(step)):
            cause, given = rate_difference(given, self._rates()), Given()
        cause = cause or self._untrained(given, trained)
        if self._on_any_rank(cause):
            return self._fault_in_given(trained, given, expected, cause)
        unseen = [name for name in self._stepped() if name not in given.gradients]
        self._why_factor_is_hidden.append(self._what_hides_factor(given, expected, unseen))
        self._unseen.update(unseen)
        self._reference.update(given.gradients, unused="skip" if given.rates else self._recipe.unused)
        del given, expected
        self._read_weights(trained)
        if not self._all_match(self._reference) and not self._matches_another_way():
            return self._fault_in_weights()
        difference = self._buffers.difference(trained, self._reference.computing)
        return Fault(difference, []) if self._on_any_rank(difference) else None

    def blind_spot(self) -> str | None:
        """Why a run in which no step differed still shows too little."""
        reference, weights = self._reference, next(iter(self._readings.values()))
        if reference.is_blind(weights):
            return "the updates are too small to tell from half of them: raise the learning rate"
        for name in sorted(self._unseen & weights.keys()):
            start, end = (each[name].to(weights[name]) for each in (reference.initial, reference.weights))
            if weights[name].equal(start) and not end.equal(start):
                return f"{name} has not moved, and its update is too small to judge: train it, or freeze it"
        return self._why_factor_is_hidden[0] if all(self._why_factor_is_hidden) else None

    def _start(self, trained: Any) -> None:
        dtypes = {name: each.dtype for name, each in plain_parameters(trained)} if is_engine(trained) else {}
        self._has_masters = any(dtype.itemsize < 4 for dtype in dtypes.values())
        if self._has_masters:  # DeepSpeed makes them from the rounded weights
            for name, weight in self._recipe.model.named_parameters():
                weight.detach().copy_(weight.detach().to(dtypes.get(name, weight.dtype)))
        self._reference = self._recipe.trained()

    def _find_gradients(self, batches: list[MicroBatch]) -> ExpectedGradients:
        recipe, reference = self._recipe, self._reference
        reference.round_weights()
        self._loss = ReplayedLoss(recipe.loss, reference.computing)
        data = [batch.data for batch in batches]
        if recipe.size:
            sizes = [float(recipe.size(each)) for each in data]
        else:
            terms = [
                [] if is_empty(each.data) else terms_of(self._loss(reference.computing, each))
                for each in batches
            ]
            sizes = sizes_of(data, terms) if batches else []
        recipe.steps.append(batches)
        recipe.sizes.append(sizes)
        reference.find_gradients(batches, self._loss, sizes)
        self._has_unused |= any(reference.gradients[name] is None for name in reference.optimized)
        return ExpectedGradients(dict(reference.gradients), recipe.max_grad_norm, self._tolerance())

    def _tolerance(self) -> float:
        if self._recipe.tolerance is not None:
            return self._recipe.tolerance
        return usual_tolerance(bool(self._loss.half_precision))

    def _stepped(self) -> list[str]:
        optimized = self._reference.optimized
        return [
            name for name, each in self._reference.gradients.items() if name in optimized and each is not None
        ]

    def _rates(self) -> dict[str, float]:
        rates = learning_rates(self._reference.optimizer)
        return {name: rates[each] for name, each in self._reference.parameters.items() if each in rates}

    def _given_difference(
        self, given: Given, expected: ExpectedGradients
    ) -> tuple[str | None, ExpectedGradients]:
        self._fold_rates_into_gradients(given, expected)
        found = expected.difference(given)
        if self._on_any_rank(found):  # measuring is costly, and most training passes without it
            expected = replace(expected, noise=self._rounding_noise(expected))
            found = expected.difference(given)
        return "; ".join(filter(None, [found, rate_difference(given, self._rates())])) or None, expected

    def _rounding_noise(self, expected: ExpectedGradients) -> dict[str, float]:
        """None is allowed for where it would excuse any fault."""
        import torch

        model, half_precision = self._reference.computing, self._loss.half_precision
        if not self._on_all_ranks(self._loss.is_repeatable(model, self._any_batch())):
            return {}
        epsilon = torch.finfo(half_precision or torch.float32).eps
        noise = rounding_noise(model, self._scaled_gradients, expected.gradients, epsilon)
        most = _MOST_NOISE_IN_HALF_PRECISION if half_precision else _MOST_NOISE
        self._is_too_noisy = math.hypot(*noise.values()) > most * expected.norm
        return {} if self._is_too_noisy else noise

    def _fold_rates_into_gradients(self, given: Given, expected: ExpectedGradients) -> None:
        """To SGD, a sum over N ranks at an Nth of the rate is the same as their mean."""
        rates = self._rates()
        has_all_rates = given.rates.keys() == given.gradients.keys()
        if not (self._is_sgd() and has_all_rates and rate_difference(given, rates)):
            return
        if all(rates.get(name) and abs(rate / rates[name] - 1) > 0.2 for name, rate in given.rates.items()):
            folded = {
                name: each * (given.rates[name] / rates[name]) for name, each in given.gradients.items()
            }
            if folded and not expected.difference(replace(given, gradients=folded)):
                given.gradients, given.rates = folded, rates

    def _scaled_gradients(self, scale: float, sizes: Sequence[float] = ()) -> dict[str, Tensor | None]:
        sizes = sizes or self._recipe.sizes[-1]
        shares = [scale * size / sum(sizes) for size in sizes]
        return weighted_gradients(self._reference.computing, self._recipe.steps[-1], self._loss, shares)

    def _takes_gradients_as_given(self, step: Observation) -> bool:
        """An optimizer of the user's own may still reduce or scale them inside its `step`."""
        own = self._reference.optimizer
        known = ("torch.", "deepspeed.", "transformers.")
        are_known = all(kind is type(own) or kind.__module__.startswith(known) for kind in step.optimizers)
        return are_known and not own._optimizer_step_pre_hooks

    def _untrained(self, given: Given, trained: Any) -> str | None:
        """The update of a small parameter may be lost in rounding, so its absence is seen only here."""
        if not given.gradients or (given.other_elements and not is_engine(trained)):
            return None
        reference, rates = self._reference, self._rates()
        for name in sorted(given.gradients.keys() - reference.optimized):
            if norm_of(given.gradients[name]) and given.rates.get(name):
                return f"{name} is trained, though the one process's optimizer leaves it out"
        left_out = [name for name in self._stepped() if name not in given.gradients and rates[name]]
        weights = full_weights(trained) if left_out else {}
        for name in left_out:
            is_unmoved = name in weights and weights[name].equal(reference.weights[name].to(weights[name]))
            if is_unmoved and norm_of(reference.gradients[name]):
                return f"{name} is not trained: no optimizer was given a gradient for it"
        return None

    def _is_sgd(self) -> bool:
        import torch

        return isinstance(self._reference.optimizer, torch.optim.SGD)

    def _what_hides_factor(self, given: Given, expected: ExpectedGradients, unseen: list[str]) -> str | None:
        """Clipping cancels a wrong factor in the gradient, and so do Adam and most other optimizers."""
        factor = expected.factor_of_others(given, unseen)
        if abs(factor - 1) <= expected.tolerance:
            return None
        if expected.clipping < 1 and not given.clipping:
            return (
                "every step is clipped in a way that cannot be watched, which would hide a wrong factor in "
                "the gradient: call torch.nn.utils.clip_grad_norm_, or raise the limit until a step is not "
                "clipped"
            )
        if not unseen or self._is_sgd():
            return None
        size = f", whose gradients are {shown_factor(factor)} times as large" if math.isfinite(factor) else ""
        return (
            f"{type(self._reference.optimizer).__name__} would hide a wrong factor in the gradient of "
            f"{unseen[0]}, which no optimizer of torch's was seen to get"
            + (f". One got other tensors{size}" if given.other_elements else "")
            + ": check this training with SGD"
        )

    def _read_weights(self, trained: Any) -> None:
        weights = full_weights(trained)
        self._readings = {"": weights}
        if self._has_masters:
            self._readings = {"the master copy of ": weights | self._master_weights(trained), "": weights}
        is_rounded = any(each.is_floating_point() and each.element_size() < 4 for each in weights.values())
        if is_rounded or self._unseen or self._recipe.tolerance is not None:
            self._weight_tolerance = self._tolerance()

    def _master_weights(self, engine: Any) -> dict[str, Any]:
        """In half precision a small update shows only in these."""
        read = sys.modules["deepspeed"].utils.safe_get_full_fp32_param
        optimized = self._reference.optimized
        masters = {name: read(weight) for name, weight in plain_parameters(engine) if name in optimized}
        return {name: master for name, master in masters.items() if master is not None}

    def _matches_another_way(self) -> bool:
        """Where gradients were not seen, their rounding is unknown, and so is what became of missing ones."""
        if not self._unseen:
            return False
        if not self._recipe.measures_noise:
            self._recipe = replace(self._recipe, measures_noise=True)
            self._reference = self._recipe.trained()
            if self._all_match(self._reference):
                return True
        if self._recipe.unused == "zero" or not self._has_unused:
            return False
        # Frameworks differ on whether a parameter without a gradient is stepped, and both ways are right.
        recipe = replace(self._recipe, unused="zero")
        reference = recipe.trained()
        if matches := self._all_match(reference):
            self._recipe, self._reference = recipe, reference
        return matches

    def _fault_in_given(
        self, trained: Any, given: Given, expected: ExpectedGradients, cause: str | None
    ) -> Fault:
        causes = self._divergence("gradient of ", given.gradients)
        obstacle = None
        if self._on_any_rank(expected.difference(given)):
            equal = self._scaled_gradients(1.0, [float(size > 0) for size in self._recipe.sizes[-1]])
            if self._on_all_ranks(not replace(expected, gradients=equal).difference(given)):
                causes.append(_MEAN_OF_MEANS)
            obstacle = None if causes else self._obstacle()
        if self._loss.was_left_in_evaluation:
            causes.append("train runs the model in evaluation mode")
        self._reference.update()
        self._weight_tolerance = self._tolerance()
        self._read_weights(trained)
        difference = "; ".join(filter(None, [self._difference(self._reference), cause]))
        return Fault(difference or None, causes, obstacle)

    def _fault_in_weights(self) -> Fault:
        causes = self._divergence("", self._readings[""])
        difference = self._difference(self._reference)
        if not self._unseen:
            other = "the optimizer was given what it should be, so look at its other settings and its state"
            return Fault(difference, causes or [other])
        equal = replace(
            self._recipe, sizes=[[float(size > 0) for size in step] for step in self._recipe.sizes]
        )
        if self._all_match(equal.trained()):
            causes.append(_MEAN_OF_MEANS)
        return Fault(difference, causes, None if causes else self._obstacle())

    def _obstacle(self) -> str | None:
        obstacle = self._loss.obstacle(self._reference.computing, self._any_batch())
        return obstacle or (_TOO_NOISY if self._is_too_noisy else None)

    def _any_batch(self) -> MicroBatch:
        sized = zip(self._recipe.steps[-1], self._recipe.sizes[-1], strict=True)
        return next(batch for batch, size in sized if size)

    def _divergence(self, opening: str, tensors: Mapping[str, Tensor]) -> list[str]:
        own = {name: fingerprint(each) for name, each in tensors.items() if name in self._reference.initial}
        (first, firsts), *others = gather(own, self._group).items()
        for rank, theirs in others:
            for name in firsts:
                if theirs.get(name, firsts[name]) != firsts[name]:
                    what = f"the {opening}{name}" if opening else name
                    return [f"the ranks have diverged: {what} differs between ranks {first} and {rank}"]
        return []

    def _all_match(self, reference: Reference) -> bool:
        return not self._on_any_rank(self._difference(reference))

    def _difference(self, reference: Reference) -> str | None:
        reference.tolerance = self._weight_tolerance
        for opening, weights in self._readings.items():
            if found := reference.difference(weights):
                return opening + found
        return None

    def _on_any_rank(self, value: Any) -> bool:
        return any(gather(bool(value), self._group).values())

    def _on_all_ranks(self, value: bool) -> bool:
        return all(gather(value, self._group).values())
