"""Runs one expression on plain tensors and on DTensors, and compares values and gradients."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from distrepro_hunts.dtensor.inputs import Inputs, Placements, arguments_of, shard_of

_TOLERANCE = 1e-4  # of the largest element; rounding in float32 stays well below it
_SMALLEST_SCALE = 0.1  # a result that cancels to zero still has the rounding of its terms


class Wrong(Exception):
    """The arguments are what is wrong, such as "value", and the figures."""


class FailedElsewhere(Exception):
    """Another rank met an error, so this one gives up the expression too."""


@dataclass(frozen=True)
class Reference:
    results: dict[str, Any]
    incoming: dict[str, Any]  # the gradient that each differentiable result is given
    gradients: dict[str, Any]


def reference(code: str, inputs: Inputs) -> Reference | None:
    """None where torch itself rejects the expression, as it may for these sizes or strides."""
    arguments = {name: inputs.plain(name) for name in arguments_of(code)}
    try:
        results = _named(_evaluate(code, arguments, inputs.sizes))
        generator = torch.Generator().manual_seed(0)
        incoming = {
            name: torch.randn(each.shape, generator=generator).to(each.dtype)
            for name, each in results.items()
            if each.requires_grad
        }
        return Reference(results, incoming, _gradients(results, incoming, arguments))
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None


class Computation:
    """An expression on DTensors."""

    def __init__(self, code: str, placements: Mapping[str, Placements], inputs: Inputs) -> None:
        self._code, self._inputs = code, inputs
        self._arguments = {name: inputs.distributed(name, each) for name, each in placements.items()}
        self.results: dict[str, Any] = {}
        self._wholes: dict[str, Any] = {}

    def check_values(self, expected: Reference) -> None:
        with _together():
            self.results = _named(_evaluate(self._code, self._arguments, self._inputs.sizes))
            _check_layouts("value", self.results, expected.results)
        with _together():
            self._wholes = _checked_wholes("value", self.results, expected.results)

    def check_gradients(self, expected: Reference, how: str | None) -> None:
        """`how` the incoming gradient is placed. With None it comes through `full_tensor`."""
        with _together():
            ends = self.results if how else self._wholes
            incoming = {name: self._placed(each, ends[name], how) for name, each in expected.incoming.items()}
            gradients = _gradients(ends, incoming, self._arguments)
            _check_layouts("gradient", gradients, expected.gradients)
        with _together():
            _checked_wholes("gradient", gradients, expected.gradients)

    def _placed(self, gradient: Any, end: Any, how: str | None) -> Any:
        if not isinstance(end, DTensor):
            return gradient
        mesh = self._inputs.mesh
        if how == "Partial" and gradient.dtype == torch.float32:
            share = (1 + dist.get_rank()) / sum(range(1 + mesh.size()))
            return DTensor.from_local(gradient * share, mesh, [Partial()] * mesh.ndim)
        replicated = DTensor.from_local(gradient, mesh, [Replicate()] * mesh.ndim)
        return _moved(replicated, Shard(0)) if how == "Shard" and gradient.ndim else replicated


@contextlib.contextmanager
def _together() -> Iterator[None]:
    """What one rank finds wrong, all of them raise."""
    try:
        yield
    except Wrong as wrong:
        tell_all(wrong)
    else:
        tell_all(None)


def tell_all(news: Wrong | FailedElsewhere | None) -> None:
    """Raises the first rank's news, if any has some."""
    count = torch.tensor([news is not None], dtype=torch.int32)
    dist.all_reduce(count)
    if count:
        gathered: list[Exception | None] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, news)
        raise next(filter(None, gathered))


def _evaluate(code: str, arguments: Mapping[str, Any], sizes: Mapping[str, int]) -> Any:
    names = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, **sizes, **arguments}
    names |= {"moved": _moved, "Replicate": Replicate, "Shard": Shard}
    exec(_compiled(code), names)
    return names["result"]


@functools.cache
def _compiled(code: str) -> CodeType:
    *statements, last = code.split("; ")
    # Under this file's name, so that its frames count as the hunt's own.
    return compile("; ".join([*statements, f"result = {last}"]), __file__, "exec")


def _moved(tensor: Any, placement: Any) -> Any:
    if isinstance(tensor, DTensor):
        return tensor.redistribute(placements=[placement] * tensor.device_mesh.ndim)
    return (
        tensor if placement.is_replicate() else tensor.narrow(placement.dim, 0, tensor.shape[placement.dim])
    )


def _named(returned: Any) -> dict[str, Any]:
    if isinstance(returned, tuple | list):
        return {f"result {number}": each for number, each in enumerate(returned)}
    return {"the result": returned if torch.is_tensor(returned) else torch.tensor(returned)}


def _gradients(
    ends: Mapping[str, Any], incoming: Mapping[str, Any], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """An argument that gets no gradient has zeros."""
    leaves = {f"{name}.grad": each for name, each in arguments.items() if each.requires_grad}
    reached = [name for name in incoming if ends[name].requires_grad]
    if reached:
        torch.autograd.backward([ends[name] for name in reached], [incoming[name] for name in reached])
    return {
        name: torch.zeros(each.shape) if each.grad is None else each.grad for name, each in leaves.items()
    }


def _check_layouts(what: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Before gathering, which would crash on parts that do not fit together."""
    if len(actual) != len(expected):
        raise Wrong(what, f"there are {len(actual)} results, not {len(expected)}")
    for name, tensor in actual.items():
        _check_form(what, name, tensor, expected[name])
        if isinstance(tensor, DTensor) and (part := _own_part(expected[name], tensor)) is not None:
            _check_form(what, f"rank {dist.get_rank()}'s part of {name}", tensor.to_local(), part)


def _own_part(whole: Any, like: Any) -> Any:
    """None for placements of torch's own, whose parts the docs do not describe."""
    for axis, placement in enumerate(like.placements):
        if type(placement) is Shard:
            whole = shard_of(
                whole, placement.dim, like.device_mesh.size(axis), like.device_mesh.get_local_rank(axis)
            )
        elif not (placement.is_replicate() or placement.is_partial()):
            return None
    return whole


def _check_form(what: str, name: str, actual: Any, expected: Any) -> None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        forms = [f"{each.dtype} {list(each.shape)}".removeprefix("torch.") for each in (actual, expected)]
        raise Wrong(what, f"{name} is {forms[0]}, not {forms[1]}")


def _checked_wholes(what: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Each rank compares its own copy, so the ranks are also shown to agree."""
    wholes = {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in actual.items()
    }
    for name, whole in wholes.items():
        _check_form(what, name, whole, expected[name])
        if difference := _difference(whole.detach(), expected[name].detach()):
            raise Wrong(what, f"{name} has {difference}")
    return wholes


def _difference(actual: Any, expected: Any) -> str:
    differs = actual != expected
    if expected.is_floating_point() and expected.numel():
        largest = float(expected.nan_to_num(0, 0, 0).abs().max())
        # Each part of a Partial tensor is rounded, and may be much larger than the whole.
        tolerance = max(_TOLERANCE, 16 * torch.finfo(expected.dtype).eps) * max(largest, _SMALLEST_SCALE)
        differs &= ~((actual - expected).abs() <= tolerance) & ~expected.isnan()
    if not differs.any():
        return ""
    return f"{actual[differs][0].item():.6g} for {expected[differs][0].item():.6g}"
