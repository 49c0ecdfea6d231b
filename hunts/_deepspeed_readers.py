"""DeepSpeed's public ways to get at weights, gradients and optimizer state. All ranks call each of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from deepspeed.utils import zero_to_fp32

Tensors = dict[str, torch.Tensor]


def trained(engine: Any) -> dict[str, Any]:
    """A release may keep parameters without elements from its optimizer."""
    named = engine.module.named_parameters()
    return {name: weight for name, weight in named if weight.requires_grad and _shape(weight).numel()}


def gathered_weights(engine: Any) -> Tensors:
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: weight.detach().clone() for name, weight in engine.module.named_parameters()}


def read_each(engine: Any, reader: str, *arguments: str) -> Tensors:
    """`reader` names a `safe_get_` function. Local parts are joined, and a missing gradient is zero."""
    read: Callable[..., Any] = getattr(utils, reader)
    found = {}
    for name, weight in trained(engine).items():
        value = read(weight, *arguments)
        if value is None:
            assert reader.endswith("_grad"), f"{reader} returns nothing: for {name}"
            value = torch.zeros(_shape(weight))
        elif "_local_" in reader:
            value = _joined(value, _shape(weight))
        found[name] = value.detach().clone()
    return found


def scale_gradients(engine: Any, writer: str, factor: float) -> None:
    weights = list(trained(engine).values())
    if "vectorized" in writer:
        getattr(utils, writer)(weights, lambda gradient, weight: gradient * factor)
        return
    for weight in weights:
        if (gradient := getattr(utils, writer.replace("_set_", "_get_"))(weight)) is not None:
            getattr(utils, writer)(weight, gradient * factor)


def converted_checkpoint(engine: Any, folder: Path, lazily: bool) -> Tensors | None:
    """Only the first rank gets it."""
    engine.save_checkpoint(str(folder))
    torch.distributed.barrier()
    if engine.global_rank:
        return None
    arguments = {"lazy_mode": True} if lazily else {}
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(folder), **arguments)
    return {name: tensor.contiguous() for name, tensor in state.items()}


def saved_16bit_model(engine: Any, folder: Path) -> Tensors | None:
    """Only the first rank gets it."""
    assert engine.save_16bit_model(str(folder)), "save_16bit_model saves nothing"
    return None if engine.global_rank else dict(torch.load(folder / "pytorch_model.bin"))


def _shape(weight: Any) -> torch.Size:
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def _joined(part: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The last ranks' parts are padded."""
    parts = [torch.empty_like(part) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(parts, part.detach().contiguous())
    whole = torch.cat(parts)[: shape.numel()]
    return whole.view(shape) if whole.numel() == shape.numel() else whole
