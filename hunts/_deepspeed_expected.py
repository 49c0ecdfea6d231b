"""What one process gets from an example's data, and the checks that hold DeepSpeed's results against it."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch

from distrepro.hunting.example import Example
from distrepro.invariants.reference import Reference, tensor_difference
from distrepro_hunts._deepspeed_optimizers import plain_optimizer
from distrepro_hunts._deepspeed_settings import dtype_of, value_of
from distrepro_hunts._models import Batch, loss_of

Tensors = Mapping[str, torch.Tensor]

_ROUNDED_TOLERANCE = 0.08
_FEWEST_ELEMENTS = 3  # in fewer, the ranks' rounded gradients may all cancel by chance


class Expected:
    """`gradient_factor` multiplies the mean gradient. Master weights that may be rounded are `coarse`."""

    def __init__(
        self, example: Example, model: Any, clipping: float, gradient_factor: float, coarse: bool = False
    ) -> None:
        self._example, self._factor, self._dtype = example, gradient_factor, dtype_of(example)
        self._coarse = coarse or value_of(example, "bf16_master_weights_and_grads")
        sent_as = {example["communication_data_type"], value_of(example, "grad_accum_dtype")}
        self._autocasts = value_of(example, "torch_autocast")
        # The reference does not follow this rounding, so it cannot measure it either.
        self._rounds = self._autocasts or (self._dtype != torch.bfloat16 and bool(sent_as & {"bf16", "fp16"}))
        self.model = model
        model.recompute = None
        self._start = partial(
            Reference,
            model,
            partial(plain_optimizer, example),
            dtype=None if self._dtype == torch.float32 else self._dtype,
            max_grad_norm=clipping,
            tolerance=_ROUNDED_TOLERANCE if self._coarse or self._rounds else None,
        )
        self.reference = self._start()
        self._history: list[Sequence[Batch]] = []
        self._unused: Literal["skip", "zero"] = "zero"

    def step(self, batches: Sequence[Batch]) -> None:
        self._history.append(batches)
        self.reference.step(batches, self._loss, unused=self._unused)

    def current_model(self) -> Any:
        model = copy.deepcopy(self.model)
        for name, weight in model.named_parameters():
            weight.detach().copy_(self.reference.weights[name])
        return model

    def check_weights(self, what: str, weights: Tensors) -> None:
        found = self._difference(self.reference, weights)
        if found and self._unused == "zero":
            # To skip a parameter that got no gradient is as right as to step it with zeros.
            other = self._start()
            for batches in self._history:
                other.step(batches, self._loss, unused="skip")
            if not self._difference(other, weights):
                self.reference, self._unused, found = other, "skip", None
        assert not found, f"{what}: after step {self.reference.steps}, {found}"

    def check_master_weights(self, what: str, weights: Tensors) -> None:
        """`weights` lacks those that are not trained."""
        self.check_weights(what, {**self.reference.weights, **weights})

    def check_saved(self, what: str, state: Tensors) -> None:
        missing = self.model.state_dict().keys() - state.keys()
        assert not missing, f"{what} lacks an entry: {sorted(missing)}"
        self.check_weights(f"{what} has wrong weights", state)
        self.check_buffers(f"{what} has a wrong buffer", state)

    def check_buffers(self, what: str, buffers: Tensors) -> None:
        for name, expected in self.model.named_buffers():
            assert name not in buffers or buffers[name].float().equal(expected), f"{what}: {name}"

    def check_gradients(self, what: str, gradients: Tensors) -> None:
        for name, got in gradients.items():
            expected = self.reference.gradients[name]
            if expected is None:
                expected = torch.zeros_like(self.reference.weights[name])
            self._check(what, name, got, expected, self.reference.gradient_noise.get(name, 0.0))

    def optimizer_state(self) -> dict[str, dict[str, torch.Tensor]]:
        """By key and then by parameter, the state that has a value for each weight."""
        names = {weight.data_ptr(): name for name, weight in self.reference.weights.items()}
        state: dict[str, dict[str, torch.Tensor]] = {}
        for weight, entries in self.reference.optimizer.state.items():
            for key in entries.keys() - {"step"}:
                state.setdefault(key, {})[names[weight.data_ptr()]] = entries[key]
        return dict(sorted(state.items()))

    def check_optimizer_state(self, what: str, got: Tensors, expected: Tensors) -> None:
        # Moments can cancel over the steps, so the largest of them sets a floor. Some are squares.
        tolerance = self.reference.tolerance
        floor = tolerance * max(float(each.abs().mean()) for each in expected.values() if each.numel())
        for name in got.keys() & expected.keys():
            self._check(what, name, got[name], expected[name], floor, 2 * tolerance)

    def check_number(self, what: str, got: Any, expected: float) -> None:
        is_close = abs(float(got) - expected) <= self.reference.tolerance * abs(expected)
        assert is_close, (
            f"{what}: after step {self.reference.steps} it is {float(got):.6g}, not {expected:.6g}"
        )

    def check_loss(self, what: str, got: torch.Tensor, batch: Batch) -> None:
        with torch.no_grad():
            expected = self._loss(self.current_model().to(self._dtype), batch).item() / self._factor
        self.check_number(what, got.item(), expected)

    def _loss(self, model: Any, batch: Batch) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._autocasts):
            return loss_of(model, batch) * self._factor

    def _is_comparable(self, expected: torch.Tensor) -> bool:
        return not self._rounds or expected.numel() >= _FEWEST_ELEMENTS

    def _difference(self, reference: Reference, weights: Tensors) -> str | None:
        if self._coarse:
            weights = {name: weight.to(self._dtype) for name, weight in weights.items()}
        exempt = {name: own for name, own in reference.weights.items() if not self._is_comparable(own)}
        return reference.difference({**weights, **exempt})

    def _check(
        self, what: str, name: str, got: Any, expected: Any, noise: float, tolerance: float | None = None
    ) -> None:
        if self._is_comparable(expected):
            found = tensor_difference(got, expected, tolerance or self.reference.tolerance, noise=noise)
            assert not found, f"{what}: in step {self.reference.steps}, that of {name} {found}"
