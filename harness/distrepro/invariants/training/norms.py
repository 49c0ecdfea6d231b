"""Errors of tensors, as shares of their norms."""

import math
from typing import Any, TypeAlias

Tensor: TypeAlias = Any  # torch is imported only once it is needed

TOLERANCE = 2e-4  # of the norm of a gradient or an update
HALF_PRECISION_TOLERANCE = 0.04


def usual_tolerance(is_half_precision: bool) -> float:
    return HALF_PRECISION_TOLERANCE if is_half_precision else TOLERANCE


def tensor_difference(got: Tensor, expected: Tensor, tolerance: float, *, noise: float = 0.0) -> str | None:
    """How `got` is off by more than `tolerance` of the norm, besides `noise` in each element."""
    got, expected = got.detach().to(expected.device), expected.detach()
    if got.shape != expected.shape:
        return f"has the shape {list(got.shape)}, expected {list(expected.shape)}"
    if not (got.isfinite().all() and expected.isfinite().all()):
        return "is not finite" if expected.isfinite().all() else "is not finite in the reference"
    got, expected = _widened(got), _widened(expected)
    norm = norm_of(expected)
    if excess(got, expected, noise) <= tolerance * norm:
        return None
    if not norm:
        return f"has the norm {norm_of(got):.3g}, expected zero"
    if not got.any():
        return "is zero"
    factor = nearest_factor(got, expected)
    if excess(got, factor * expected, noise) <= tolerance * norm * abs(factor):
        return f"is {shown_factor(factor)} times the expected value"
    return f"is off by {norm_of(got - expected) / norm:.3g} of its norm, where {tolerance:g} is allowed"


def _widened(tensor: Tensor) -> Tensor:
    import torch

    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def epsilon(tensor: Tensor) -> float:
    import torch

    return float(torch.finfo(tensor.dtype).eps)


def norm_of(tensor: Tensor) -> float:
    return float(_widened(tensor).norm())


def root_mean_square(tensor: Tensor) -> float:
    return norm_of(tensor) / math.sqrt(tensor.numel() or 1)


def excess(got: Tensor, expected: Tensor, slack: Tensor | float) -> float:
    """The norm of the error that is left once each element has had its slack. NaN stays NaN."""
    return norm_of((_widened(got) - expected).abs().sub_(slack).clamp_(min=0))


def nearest_factor(got: Tensor, expected: Tensor) -> float:
    """The multiple of `expected` that is nearest to `got`."""
    norm = norm_of(expected)
    return float((_widened(got) * expected.conj()).sum().real) / norm**2 if norm else 0.0


def clipping_factor(norm: float, max_norm: float | None) -> float:
    return min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


def shown_factor(factor: float) -> str:
    """Three digits, or as many as it takes to differ from 1."""
    return f"{factor:.3g}" if abs(factor - 1) > 0.01 else f"{factor:.6g}"
