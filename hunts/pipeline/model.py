"""A model in parts, one for each stage. The same parts in a row are the unsplit model."""

import zlib
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from distrepro.hunting.example import Example

WIDTH = 4
LENGTH = 3  # of a row's sequence
TOKENS = 8


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor
    keywords: dict[str, Any]  # for every stage


class Part(torch.nn.Module):
    def __init__(self, example: Example, index: int, count: int) -> None:
        super().__init__()
        self.is_first, self.is_last = index == 0, index == count - 1
        self.boundary, self.recompute = (
            example["boundary"],
            example["split"] != "traced" and example["recompute"],
        )
        self.output, self.twice = example["output"], example["layer_use"] == "twice"
        self.in_place = example["in_place"]
        has_tokens = self.is_first and example["input"] == "tokens"
        self.embedding = torch.nn.Embedding(TOKENS, WIDTH) if has_tokens else None
        is_bare = index == 1 and not self.is_last and example["bare_stage"]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(0 if is_bare else 2))
        norms = {"layer": torch.nn.LayerNorm(WIDTH), "batch": torch.nn.BatchNorm1d(LENGTH)}
        self.norm = None if is_bare else norms.get(example["norm"])
        self.unused = torch.nn.Linear(WIDTH, WIDTH) if example["unused"] else None
        if example["layer_use"] == "tied" and not is_bare:
            self.layers[1].weight = self.layers[0].weight
        frozen = example["frozen"]
        if frozen == "first_layers":
            self.layers[:1].requires_grad_(False)
        elif index == {"first_stage": 0, "second_stage": 1, "last_stage": count - 1}.get(frozen):
            self.requires_grad_(False)

    def forward(self, x: Any, extra: Any = None, *, gate: Any = None) -> Any:
        if self.embedding is not None:
            x = self.embedding(x)
        if self.boundary == "transposed" and not self.is_first:
            x = x.transpose(1, 2)
        if extra is not None and self.boundary != "unused":
            x = x + extra.to(x.dtype) / 2
        if self.recompute and torch.is_grad_enabled() and x.requires_grad:
            y = checkpoint(self._through_layers, x, use_reentrant=self.recompute == "reentrant")
        else:
            y = self._through_layers(x)
        if self.norm is not None:
            y = self.norm(y)
        if gate is not None:
            y = y * gate
        if self.is_last:
            return y if self.output == "tensor" else (y, y.sum(-1))
        return self._for_next_stage(y, x if extra is None else extra)

    def _through_layers(self, x: Any) -> Any:
        for layer in [*self.layers, *self.layers][: len(self.layers) + self.twice]:
            x = layer(x)
            x = x.tanh_() if self.in_place else x.tanh()
        return x * 1.5

    def _for_next_stage(self, y: Any, earlier: Any) -> Any:
        match self.boundary:
            case "transposed":
                return y.transpose(1, 2)
            case "view":
                return y.flatten(1).view(y.shape)
            case "two" | "unused":
                return y, y.sin()
            case "passed_on":
                return y, earlier
            case "same_twice":
                return y, y
            case "mask":
                return y, y > 0
            case "detached":
                return y, y.detach().cos()
        return y


class Whole(torch.nn.Module):
    def __init__(self, example: Example, count: int) -> None:
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.parts = torch.nn.ModuleList(Part(example, index, count) for index in range(count))

    def forward(self, x: Any, gate: Any = None) -> Any:
        for part in self.parts:
            x = part(*as_tuple(x), gate=gate)
        return x


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def batch_for(example: Example, rows: int, call: int, replica: int) -> Batch:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{call} {replica}".encode()))
    targets = torch.randn(rows, LENGTH, WIDTH, generator=generator)
    if example["input"] == "tokens":
        inputs = torch.randint(TOKENS, (rows, LENGTH), generator=generator)
    else:
        inputs = torch.randn(rows, LENGTH, WIDTH, generator=generator)
    gates = {"tensor": 1 + torch.rand(rows, 1, 1, generator=generator), "number": 0.5 + call}
    keyword = None if example["split"] == "traced" else example["keyword"]
    return Batch(inputs, targets, {"gate": gates[keyword]} if keyword else {})


def micro_batches(batch: Batch, count: int) -> list[Batch]:
    def piece(value: Any, index: int) -> Any:
        return value.tensor_split(count)[index] if torch.is_tensor(value) else value

    inputs, targets, keywords = batch
    return [
        Batch(piece(inputs, i), piece(targets, i), {name: piece(each, i) for name, each in keywords.items()})
        for i in range(count)
    ]


def loss_of(output: Any, targets: torch.Tensor, reduction: str, weight: float = 1.0) -> torch.Tensor:
    return weight * torch.nn.functional.mse_loss(as_tuple(output)[0], targets, reduction=reduction)
