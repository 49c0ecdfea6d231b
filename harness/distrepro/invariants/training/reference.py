"""One process that trains on all the data, to hold a distributed run against."""

import copy
import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from distrepro.invariants.training import norms
from distrepro.invariants.training.norms import Tensor, epsilon, excess, norm_of, root_mean_square

_RESCALING = 0.7  # no power of two, so that a backward pass rounds differently under it
_NOISE_MARGIN = 4
_ROUNDING_OF_A_SUM = 1e-6  # in fp32, of the many terms that make one element's gradient


class Reference:
    """One process, training on all the data. `copy.deepcopy` keeps its place.

    `optimizer(model)` returns an optimizer, or an optimizer and a scheduler. It is called on several copies.
    With a `dtype`, a copy of that type computes the gradients of fp32 master weights. Those start as the
    model's, so round the model first to follow a framework that makes its master weights from rounded ones.
    Without `measures_noise` it is stricter, since it allows nothing for the gradients' rounding, and cheaper.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Callable[[Any], Any],
        *,
        dtype: Any = None,
        max_grad_norm: float | None = None,
        tolerance: float | None = None,
        measures_noise: bool = True,
    ) -> None:
        self._master = self.computing = copy.deepcopy(model)
        if dtype is not None:
            self._master.float()
            self.computing = copy.deepcopy(model).to(dtype)
            self.computing.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)
        self.parameters = dict(self._master.named_parameters())
        self._computed = dict(self.computing.named_parameters())
        self.optimizer, self.scheduler = _with_scheduler(optimizer(self._master))
        self._margin = _RoundingMargin(self._master, optimizer) if measures_noise else None
        self._max_grad_norm = max_grad_norm
        is_half = any(weight.element_size() < 4 for weight in self._computed.values())
        self.tolerance = norms.usual_tolerance(is_half) if tolerance is None else tolerance
        self.initial = self._previous = _copied(self.weights)
        self._travelled = dict.fromkeys(self.initial, 0.0)  # the sum of the norms of a parameter's updates
        self.gradients: dict[str, Tensor | None] = dict.fromkeys(self.initial)  # before clipping
        self.gradient_noise: dict[str, float] = {}  # how far rounding may move an element of each
        self.sparse_rows: dict[str, list[int]] = {}  # those that each sparse gradient has, even with zeros
        self.norm = self.loss = math.nan
        self.steps = 0

    @property
    def weights(self) -> dict[str, Tensor]:
        """The master weights themselves: the next step changes them."""
        return {name: weight.detach() for name, weight in self.parameters.items()}

    @property
    def optimized(self) -> set[str]:
        """The names of the trainable parameters that the optimizer holds."""
        held = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        return {name for name, each in self.parameters.items() if each in held and each.requires_grad}

    def step(
        self,
        batches: Sequence[Any],
        loss: Callable[[Any, Any], Any],
        sizes: Sequence[float] | None = None,
        *,
        unused: Literal["skip", "zero"] = "skip",
        rounded: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`loss(model, batch)` is a mean over a batch's rows or tokens, and `sizes` counts those.

        A trainable parameter that gets no gradient is skipped, or is stepped with a gradient of zero.
        With a `dtype`, the gradients are found at the `rounded` weights if there are any. Give those of the
        training under test once they have passed, so that their rounding does not grow from step to step.
        """
        if unused not in ("skip", "zero"):
            raise ValueError(f'unused must be "skip" or "zero", not {unused!r}')
        self.round_weights(rounded)
        self.find_gradients(batches, loss, [1] * len(batches) if sizes is None else sizes)
        self.update(unused=unused)

    def round_weights(self, rounded: Mapping[str, Tensor] | None = None) -> None:
        """Brings the copy that computes up to date. A step is this, `find_gradients` and `update`."""
        if self.computing is not self._master:
            source = rounded or self.weights
            for name, weight in self._computed.items():
                weight.detach().copy_(source[name])

    def update(
        self, given: Mapping[str, Tensor] | None = None, *, unused: Literal["skip", "zero"] = "skip"
    ) -> None:
        """The `given` gradients are clipped already, and take the place of those that were found."""
        import torch

        for name, weight in self.parameters.items():
            if unused == "zero" and weight.requires_grad and self.gradients[name] is None:
                self.gradients[name] = torch.zeros_like(weight)
        gradients = {name: gradient for name, gradient in self.gradients.items() if gradient is not None}
        self.norm = math.hypot(*map(norm_of, gradients.values()))
        scale = norms.clipping_factor(self.norm, self._max_grad_norm)
        clipped = {name: each * scale for name, each in gradients.items() if name not in (given or {})}
        clipped |= {name: each.to(self.initial[name].dtype) for name, each in (given or {}).items()}
        self._previous = _copied(self.weights)
        _step(self._master, self.optimizer, clipped.pop, set(clipped), self.sparse_rows)
        if self._margin:
            self._margin.follow(self, self._previous, gradients, scale)
        if self.scheduler is not None:
            self.scheduler.step()
        for name, weight in self.weights.items():
            self._travelled[name] += norm_of(weight - self._previous[name])
        self.steps += 1

    def difference(self, weights: Mapping[str, Tensor]) -> str | None:
        """The first parameter whose update is off. Names that are no parameter's are ignored."""
        names: dict[Any, list[str]] = {}  # a tied parameter has several
        for name, weight in self._master.named_parameters(remove_duplicate=False):
            names.setdefault(weight, []).append(name)
        for weight, aliases in names.items():
            if not any(name in weights for name in aliases):
                return f"{aliases[0]} is missing"
            for name in aliases:
                if name in weights and (found := self._update_difference(aliases[0], weights[name], weight)):
                    return f"{name} {found}"
        return None

    def is_blind(self, read: Mapping[str, Tensor]) -> bool:
        """Whether half of every update would pass too, in the dtypes that the weights are `read` in."""
        return not any(
            self._update_difference(
                name, weight.lerp(self.initial[name], 0.5).to(read.get(name, weight)), weight
            )
            for name, weight in self.weights.items()
            if self._travelled[name]
        )

    def find_gradients(
        self, batches: Sequence[Any], loss: Callable[[Any, Any], Any], sizes: Sequence[float]
    ) -> None:
        """To measure noise, each backward pass runs twice. The two differ by what rounding can do."""
        import torch

        if not sum(sizes) > 0:
            raise ValueError("a step has no data")
        first: dict[str, Tensor] = {}
        second: dict[str, Tensor] = {}
        self.loss, self.sparse_rows = 0.0, {}
        for batch, size in zip(batches, sizes, strict=True):
            if size:  # the mean of nothing is NaN
                share = size / sum(sizes)
                with torch.enable_grad():
                    value = loss(self.computing, batch)
                    if value.requires_grad:
                        value.backward(retain_graph=bool(self._margin))
                        self._move_gradients(first, share)
                    if value.requires_grad and self._margin:
                        (value * _RESCALING).backward()
                        self._move_gradients(second, share / _RESCALING)
                self.loss += value.item() * share
        self.gradients = {name: first.get(name) for name in self.initial}
        if self._margin:
            self._measure_noise(first, second)

    def _measure_noise(self, first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> None:
        largest = max(map(root_mean_square, first.values()), default=0.0)
        self.gradient_noise = {}
        for name, weight in self._computed.items():
            if name in first:
                # Two passes over a few elements can agree by chance, so the largest gradient sets a floor.
                of_one_element = max(epsilon(weight), _ROUNDING_OF_A_SUM)
                floor = largest * max(epsilon(first[name]), of_one_element / (weight.numel() or 1))
                measured = root_mean_square(second[name].sub_(first[name]))
                self.gradient_noise[name] = _NOISE_MARGIN * max(measured, floor)

    def _move_gradients(self, totals: dict[str, Tensor], share: float) -> None:
        for name, weight in self._computed.items():
            if weight.grad is not None:
                if weight.grad.is_sparse:
                    rows = weight.grad.coalesce().indices()[0].tolist()
                    self.sparse_rows[name] = sorted({*rows, *self.sparse_rows.get(name, ())})
                part = weight.grad.to_dense().to(self.initial[name].dtype)
                totals[name] = totals[name].add_(part, alpha=share) if name in totals else part * share
                weight.grad = None

    def _update_difference(self, name: str, got: Tensor, expected: Tensor) -> str | None:
        got, expected = got.detach().to(expected.device), expected.detach()
        if got.shape != expected.shape:
            return f"has the shape {list(got.shape)}, expected {list(expected.shape)}"
        if not (expected.is_floating_point() or expected.is_complex()):
            return None if got.equal(expected) else "has changed"
        allowed = self.tolerance * self._travelled[name]
        if norm_of(got - expected) <= allowed < math.inf:  # the usual answer, without the cost of the slack
            return None
        rounding = epsilon(got) + 2 * self.steps * epsilon(expected)
        slack = expected.abs().maximum(self.initial[name].abs()).mul_(rounding)
        slack += self._margin.of(name) if self._margin else 0.0
        if excess(got, expected, slack) <= allowed:
            return None
        if not got.isfinite().all():
            return "is not finite"
        if not expected.isfinite().all():
            return "is not finite in the reference"
        if not self._travelled[name]:
            return f"moved by {norm_of(got - expected):.3g}, and should not have moved"
        for start in (self._previous[name], self.initial[name]):
            if excess(got, start, slack) <= allowed:
                return "was not updated"
            factor = norms.nearest_factor(got - start, expected - start)
            scaled = start + factor * (expected - start)
            if factor and excess(got, scaled, slack * max(1, abs(factor))) <= allowed * abs(factor):
                return f"has an update that is {norms.shown_factor(factor)} times the expected one"
        error = norm_of(got - expected) / self._travelled[name]
        return f"has an update that is off by {error:.3g} of its norm, where {self.tolerance:g} is allowed"


class _RoundingMargin:
    """How far the rounding of gradients can move each weight.

    Adam makes a full step out of a gradient that is only noise. So two more optimizers follow the reference,
    one with the noise added to every gradient and one with it taken away.
    """

    def __init__(self, model: Any, optimizer: Callable[[Any], Any]) -> None:
        twins = {sign: copy.deepcopy(model) for sign in (1, -1)}
        self._twins = [(sign, twin, _with_scheduler(optimizer(twin))[0]) for sign, twin in twins.items()]
        self._margins: dict[str, Tensor] = {}

    def of(self, name: str) -> Tensor | float:
        return self._margins.get(name, 0.0)

    def follow(
        self, leader: Reference, start: Mapping[str, Tensor], gradients: Mapping[str, Tensor], scale: float
    ) -> None:
        def noisy(sign: int, name: str) -> Tensor:
            gradient = gradients[name]
            shifted = (gradient + sign * leader.gradient_noise.get(name, 0.0)).mul_(scale)
            # A whole row or column of zeros is exact, as in an embedding. A lone zero may be chance.
            for axis in (0, 1) if gradient.dim() == 2 else ():
                if gradient.shape[axis] > 1:
                    shifted.masked_fill_(~gradient.any(axis, keepdim=True), 0)
            return shifted

        for sign, twin, optimizer in self._twins:
            for name, weight in twin.named_parameters():
                weight.detach().copy_(start[name])
            for group, leading in zip(optimizer.param_groups, leader.optimizer.param_groups, strict=True):
                group.update({key: copy.copy(value) for key, value in leading.items() if key != "params"})
            _step(twin, optimizer, partial(noisy, sign), gradients, leader.sparse_rows)
        above, below = (dict(twin.named_parameters()) for _, twin, _ in self._twins)
        for name, weight in leader.weights.items():
            if name in gradients:
                apart = (above[name].detach() - weight).abs().maximum((below[name].detach() - weight).abs())
                self._margins[name] = apart.add_(self.of(name))


def _step(
    model: Any,
    optimizer: Any,
    gradient_of: Callable[[str], Tensor],
    used: Container[str],
    sparse_rows: Mapping[str, list[int]],
) -> None:
    import torch

    for name, weight in model.named_parameters():
        weight.grad = gradient_of(name) if name in used else None
        if weight.grad is not None and isinstance(optimizer, torch.optim.SparseAdam):
            rows = torch.tensor(sparse_rows.get(name, []), dtype=torch.int64, device=weight.device)
            weight.grad = torch.sparse_coo_tensor(
                rows[None], weight.grad[rows], weight.shape, check_invariants=True
            )
    optimizer.step()
    model.zero_grad()


def _with_scheduler(made: Any) -> tuple[Any, Any]:
    optimizer, scheduler = made if isinstance(made, tuple | list) else (made, None)
    return optimizer, scheduler


def _cast_inputs(dtype: Any, model: Any, arguments: Any, keywords: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_map_only

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, cast, (arguments, keywords))


def _copied(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in weights.items()}
