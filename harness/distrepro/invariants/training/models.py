"""What the checks of training need to know of a torch model."""

import copy
import hashlib
import sys
from collections.abc import Mapping
from typing import Any

from distrepro.invariants.exchange import from_first_rank
from distrepro.invariants.reading import gathered_from_zero3
from distrepro.invariants.training.norms import Tensor

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def full_weights(model: Any) -> dict[str, Tensor]:
    """Copies of a wrapped or sharded model's whole weights, by the plain model's names. All ranks call it."""
    named = model.items() if isinstance(model, Mapping) else plain_parameters(model)
    return {name: whole(weight) for name, weight in named}


def plain_parameters(model: Any) -> list[tuple[str, Tensor]]:
    """A wrapped model's parameters as they are, with the plain model's names."""
    return [(_plain_name(model, name), weight) for name, weight in model.named_parameters()]


def plain_buffers(model: Any) -> list[tuple[str, Tensor]]:
    return [(_plain_name(model, name), buffer) for name, buffer in model.named_buffers()]


def _plain_name(model: Any, name: str) -> str:
    *path, last = name.split(".")
    kept = []
    for part in path:
        if part not in _WRAPPER_NAMES and not (part == "module" and is_wrapper(model)):
            kept.append(part)
        model = getattr(model, part)
    return ".".join([*kept, last])


def whole(weight: Any) -> Tensor:
    """A copy of all of a tensor that may be sharded."""
    if hasattr(weight, "ds_id"):
        return gathered_from_zero3(weight)
    return (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).detach().clone()


def is_engine(model: Any) -> bool:
    return "deepspeed" in sys.modules and isinstance(model, sys.modules["deepspeed"].DeepSpeedEngine)


def is_wrapper(model: Any) -> bool:
    """It holds the real model as its `module`."""
    from torch.nn.parallel import DistributedDataParallel

    return is_engine(model) or isinstance(model, DistributedDataParallel)


def first_ranks_copy(model: Any, group: Any) -> Any:
    """A copy of the model, with the weights and buffers of the group's first rank."""
    copied = copy.deepcopy(model)
    copied.load_state_dict(from_first_rank(moved(model.state_dict(), "cpu"), group)[1])
    buffers = dict(copied.named_buffers())
    not_persistent = {name: buffers[name] for name in buffers.keys() - copied.state_dict().keys()}
    for name, first in from_first_rank(moved(not_persistent, "cpu"), group)[1].items():
        if name in buffers:
            buffers[name].data = first.to(buffers[name].device)
    return copied


def moved(value: Any, device: Any) -> Any:
    from torch.utils._pytree import tree_map

    result = tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, value)
    if hasattr(value, "_metadata"):  # a state dict's versions, which loading it reads
        result._metadata = value._metadata
    return result


def device_of(model: Any) -> Any:
    return next(model.parameters()).device


def fingerprint(tensor: Tensor) -> bytes:
    """Equal for tensors with the same bits."""
    import torch

    flat = tensor.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).digest()
