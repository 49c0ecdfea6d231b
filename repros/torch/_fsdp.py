"""Layers for the FSDP2 cases whose gradients can be worked out by hand."""

from typing import Any

import torch

WIDTH = 4  # up to four ranks each hold a part of a weight


class Scale(torch.nn.Module):
    """Multiplies by a weight of ones, so the weight's gradient under a sum is the input."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Any) -> Any:
        return x * self.weight


class Branching(torch.nn.Module):
    """Only some batches go through `sometimes`."""

    def __init__(self) -> None:
        super().__init__()
        self.always, self.sometimes = Scale(), Scale()

    def forward(self, x: Any, branch: bool) -> Any:
        return self.always(x) + self.sometimes(x) if branch else self.always(x)


def batch(value: float, device: torch.device) -> torch.Tensor:
    return torch.full((WIDTH,), float(value), device=device)


def gradient(weight: Any) -> float | None:
    """The value that all elements of a sharded weight's gradient have. Every rank must ask."""
    if weight.grad is None:
        return None
    values: list[float] = weight.grad.full_tensor().tolist()
    assert len(set(values)) == 1, f"the gradient's elements should be equal, and are {values}"
    return round(values[0], 3)
