"""The tensors of the `dtensor` hunt, and each rank's part of them, made without communication.

Real values are short binary fractions, so that the parts of a Partial tensor give exactly its value. Within a
tensor no two have the same magnitude, and none is at a round number, where functions have their corners.
"""

import math
import random
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from distrepro_hunts.dtensor.operations import ARGUMENTS

Placements = tuple[Any, ...]  # one for each dimension of the mesh

_REDUCTIONS = {
    **dict.fromkeys(["real", "positive", "fraction", "invertible"], ("sum", "avg", "max", "min", "product")),
    "integer": ("sum", "max", "min"),
}


def arguments_of(code: str) -> list[str]:
    """Numbers come before masks and indices."""
    words = dict.fromkeys(re.findall(r"(?<![.\w])\w+\b(?!=)", code))
    return sorted(
        filter(ARGUMENTS.__contains__, words), key=lambda name: ARGUMENTS[name][0] not in _REDUCTIONS
    )


def placements_for(name: str) -> list[Any]:
    """All that an argument can have on one dimension of a mesh. Masks and indices are never Partial."""
    kind, shape = ARGUMENTS[name]
    return [Replicate(), *map(Shard, range(len(shape))), *map(Partial, _REDUCTIONS.get(kind, ()))]


class Inputs:
    def __init__(self, mesh: Any, sizes: Mapping[str, int], seed: int, transposed: bool) -> None:
        self.mesh, self.sizes = mesh, sizes
        self._seed, self._transposed = seed, transposed
        self._wholes: dict[str, Any] = {}

    def _whole(self, name: str) -> Any:
        if name not in self._wholes:
            kind, letters = ARGUMENTS[name]
            shape = [self.sizes.get(letter) or int(letter) for letter in letters]
            self._wholes[name] = self._laid_out(_values(kind, shape, self.sizes, self._generator(name)))
        return self._wholes[name]

    def plain(self, name: str) -> Any:
        whole = self._whole(name)
        return whole.clone().requires_grad_(whole.is_floating_point())

    def distributed(self, name: str, placements: Placements) -> Any:
        whole = part = self._whole(name)
        for axis, placement in enumerate(placements):
            parts = _parts(part, placement, self.mesh.size(axis), self._generator(f"{name} {axis}"))
            part = self._laid_out(parts[self.mesh.get_local_rank(axis)])
        tensor = DTensor.from_local(part, self.mesh, placements, shape=whole.shape, stride=whole.stride())
        return tensor.requires_grad_(whole.is_floating_point())

    def _generator(self, purpose: str) -> Any:
        return torch.Generator().manual_seed(random.Random(f"{self._seed} {purpose}").getrandbits(32))

    def _laid_out(self, tensor: Any) -> Any:
        if self._transposed and tensor.ndim > 1:
            return tensor.mT.clone(memory_format=torch.contiguous_format).mT
        return tensor.clone(memory_format=torch.contiguous_format)


def shard_of(tensor: Any, dim: int, count: int, index: int) -> Any:
    """As `torch.chunk` cuts, with empty shards at the end where that gives too few."""
    size = tensor.shape[dim]
    most = math.ceil(size / count)
    start = min(index * most, size)
    return tensor.narrow(dim, start, min(most, size - start))


def _values(kind: str, shape: list[int], sizes: Mapping[str, int], generator: Any) -> Any:
    if kind.startswith("index below"):
        return torch.randint(sizes[kind[-1]], shape, generator=generator)
    if kind.startswith("order along"):
        return torch.rand(shape, generator=generator).argsort(int(kind[-1]))
    if kind == "integer":
        return torch.randint(-4, 5, shape, generator=generator)
    if kind == "boolean":
        return torch.rand(shape, generator=generator) < 0.5
    count = math.prod(shape)
    steps = max(64, 2 ** count.bit_length())
    fractions = (torch.randperm(steps, generator=generator)[:count].view(shape) + 0.5) / steps
    if kind == "fraction":
        return 0.125 + 0.75 * fractions
    positive = 0.25 + 2 * fractions
    if kind == "positive":
        return positive
    real = positive * (2 * torch.randint(2, shape, generator=generator) - 1)
    return real / 4 + shape[0] * torch.eye(shape[0]) if kind == "invertible" else real


def _parts(tensor: Any, placement: Any, count: int, generator: Any) -> list[Any]:
    if placement.is_replicate():
        return [tensor] * count
    if placement.is_shard():
        return [shard_of(tensor, placement.dim, count, index) for index in range(count)]
    # For each element, one rank holds what makes the reduction come out right, and the others hold noise.
    shape = (count, *tensor.shape)
    ranks = torch.arange(count).view(count, *[1] * tensor.ndim)
    decides = ranks == torch.randint(count, tensor.shape, generator=generator)
    gap = torch.randint(1, 33, shape, generator=generator)
    gap = gap / 8 if tensor.is_floating_point() else gap
    sign = 2 * torch.randint(2, shape, generator=generator) - 1
    if placement.reduce_op in ("max", "min"):
        others, rest = tensor + (gap if placement.reduce_op == "min" else -gap), tensor
    elif placement.reduce_op == "product":
        others = torch.where(decides, 1, sign * 2.0 ** torch.randint(-1, 2, shape, generator=generator))
        rest = tensor / others.prod(0)
    else:
        others = torch.where(decides, 0, sign * gap)
        rest = tensor * (count if placement.reduce_op == "avg" else 1) - others.sum(0)
    return list(torch.where(decides, rest, others))
