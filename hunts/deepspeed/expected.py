"""What one process gets from an example's data, and the checks that hold DeepSpeed's results against it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from distrepro.hunting.example import Complaint, Example
from distrepro.invariants.training.norms import tensor_difference
from distrepro.invariants.training.reference import Reference
from distrepro_hunts.common.models import Batch, loss_of
from distrepro_hunts.deepspeed.optimizers import plain_optimizer
from distrepro_hunts.deepspeed.settings import dtype_of, value_of

Tensors = Mapping[str, torch.Tensor]

_ROUNDED_TOLERANCE = 0.08
_FEWEST_ELEMENTS = 3  # in fewer, the ranks' rounded gradients may all cancel by chance


class _Step(NamedTuple):
    batches: Sequence[Batch]
    start: Tensors | None  # the engine's weights before it, which have been checked


class Expected:
    """`gradient_factor` multiplies the mean gradient. Each check takes what to say, and what was read."""

    def __init__(self, example: Example, model: Any, clipping: float, gradient_factor: float) -> None:
        self._example, self._model, self._clipping, self._factor = example, model, clipping, gradient_factor
        model.recompute = None
        self._dtype, self._autocasts = dtype_of(example), value_of(example, "torch_autocast")
        self._has_rounded_masters = value_of(example, "bf16_master_weights_and_grads")
        kept_as = {example["communication_data_type"], value_of(example, "grad_accum_dtype")}
        # The reference does not follow this rounding, so it cannot measure it either.
        self._rounds = self._autocasts or (self._dtype != torch.bfloat16 and bool(kept_as & {"bf16", "fp16"}))
        self._unused: Literal["skip", "zero"] = "zero"
        self._measures_noise = False
        self._history: list[_Step] = []
        self._reference = self._replayed(self._unused)

    def step(self, batches: Sequence[Batch], start: Tensors | None) -> None:
        self._history.append(_Step(_merged(batches) if self._dtype == torch.float32 else batches, start))
        self._step(self._reference, self._history[-1], self._unused)

    def check(self, check: Callable[..., None], *arguments: Any) -> None:
        """Runs a `check_` method. Most pass with no allowance for rounding, which is slow to measure."""
        try:
            check(self, *arguments)
            return
        except AssertionError:
            if self._measures_noise:
                raise
        self._measures_noise = True
        self._reference = self._replayed(self._unused)
        check(self, *arguments)

    def forget_optimizer(self, weights: Tensors) -> None:
        """Starts anew from the engine's weights, since the error that they were allowed stays in them.

        The engine may make its master weights from those rounded ones, or keep the ones that it had.
        """
        self._model, self._history = self._model_with(weights), []
        self._has_rounded_masters = self._dtype != torch.float32
        self._reference = self._replayed(self._unused)

    def check_weights(self, what: str, weights: Tensors) -> None:
        found = self._difference(self._reference, weights)
        if found and self._unused == "zero":
            # To skip a parameter that got no gradient is as right as to step it with zeros.
            other = self._replayed("skip")
            if not self._difference(other, weights):
                self._reference, self._unused, found = other, "skip", None
        assert not found, Complaint(what, f"after step {self._reference.steps}, {found}")

    def check_trained_weights(self, what: str, weights: Tensors) -> None:
        self.check_weights(what, {**self._reference.weights, **weights})

    def check_saved(self, what: str, state: Tensors) -> None:
        missing = self._model.state_dict().keys() - state.keys()
        assert not missing, Complaint(f"{what} lacks an entry", f"{sorted(missing)}")
        self.check_weights(f"{what} has wrong weights", state)
        self.check_buffers(f"{what} has a wrong buffer", state)

    def check_buffers(self, what: str, buffers: Tensors) -> None:
        for name, expected in self._model.named_buffers():
            assert name not in buffers or buffers[name].float().equal(expected), Complaint(what, name)

    def check_gradients(self, what: str, gradients: Tensors) -> None:
        reference = self._reference
        for name, got in gradients.items():
            expected = reference.gradients[name]
            if expected is None:
                expected = torch.zeros_like(reference.weights[name])
            self._compare(what, name, got, expected, reference.gradient_noise.get(name, 0.0))

    def check_optimizer_state(self, what: str, got: Tensors, key: str) -> None:
        names = {weight.data_ptr(): name for name, weight in self._reference.weights.items()}
        state = self._reference.optimizer.state
        expected = {names[weight.data_ptr()]: state[weight][key] for weight in state if weight.numel()}
        # A moment can cancel over the steps, so the largest of them sets a floor.
        floor = self._reference.tolerance * max(float(each.abs().mean()) for each in expected.values())
        for name in filter(expected.__contains__, got):
            self._compare(
                what, name, got[name], expected[name], floor, is_squared=key in ("exp_avg_sq", "sum")
            )

    def check_norm(self, what: str, got: Tensors) -> None:
        self._compare_numbers(what, got["norm"].item(), self._reference.norm)

    def check_loss(self, what: str, got: Tensors, batch: Batch) -> None:
        with torch.no_grad():
            expected = (
                self._loss(self._model_with(self._reference.weights).to(self._dtype), batch).item()
                / self._factor
            )
        self._compare_numbers(what, got["loss"].item(), expected)

    def _replayed(self, unused: Literal["skip", "zero"]) -> Reference:
        reference = Reference(
            self._model,
            lambda model: plain_optimizer(self._example, model),
            # Even fp32 is named if gradients are rounded: only with a dtype are the engine's weights used.
            dtype=None if self._dtype == torch.float32 and not self._rounds else self._dtype,
            max_grad_norm=self._clipping,
            tolerance=_ROUNDED_TOLERANCE if self._has_rounded_masters or self._rounds else None,
            measures_noise=self._measures_noise,
        )
        for step in self._history:
            self._step(reference, step, unused)
        return reference

    def _step(self, reference: Reference, step: _Step, unused: Literal["skip", "zero"]) -> None:
        sizes = [len(batch.targets) for batch in step.batches]
        reference.step(step.batches, self._loss, sizes, unused=unused, rounded=step.start)

    def _loss(self, model: Any, batch: Batch) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._autocasts):
            return loss_of(model, batch) * self._factor

    def _model_with(self, weights: Tensors) -> Any:
        model = copy.deepcopy(self._model)
        for name, weight in model.named_parameters():
            weight.detach().copy_(weights[name])
        return model

    def _is_comparable(self, expected: torch.Tensor) -> bool:
        return not self._rounds or expected.numel() >= _FEWEST_ELEMENTS

    def _difference(self, reference: Reference, weights: Tensors) -> str | None:
        if self._has_rounded_masters:
            weights = {name: weight.to(self._dtype) for name, weight in weights.items()}
        exempt = {name: own for name, own in reference.weights.items() if not self._is_comparable(own)}
        return reference.difference({**weights, **exempt})

    def _compare(
        self, what: str, name: str, got: Any, expected: Any, noise: float, is_squared: bool = False
    ) -> None:
        if self._is_comparable(expected):
            tolerance = self._reference.tolerance * (2 if is_squared else 1)
            found = tensor_difference(got, expected, tolerance, noise=noise)
            assert not found, Complaint(what, f"in step {self._reference.steps}, that of {name} {found}")

    def _compare_numbers(self, what: str, got: float, expected: float) -> None:
        is_close = abs(got - expected) <= self._reference.tolerance * abs(expected)
        assert is_close, Complaint(
            what, f"after step {self._reference.steps} it is {got:.6g}, not {expected:.6g}"
        )


def _merged(batches: Sequence[Batch]) -> list[Batch]:
    """Fewer passes are quicker. In half precision they would round unlike the ranks'."""
    merged = []
    for takes_branch in (False, True):
        if alike := [batch for batch in batches if batch.takes_branch == takes_branch]:
            inputs, targets, _ = zip(*alike, strict=True)
            merged.append(Batch(torch.cat(inputs), torch.cat(targets), takes_branch))
    return merged
