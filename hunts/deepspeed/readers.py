"""DeepSpeed's public ways to get at weights, gradients and optimizer state."""

import argparse
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import zero_to_fp32

from distrepro.hunting.example import Complaint
from distrepro_hunts.common.releases import offered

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
            assert reader.endswith("_grad"), Complaint(f"{reader} returns nothing", f"for {name}")
            value = torch.zeros(_shape(weight))
        elif "_local_" in reader:
            value = _joined(value, _shape(weight))
        found[name] = value.detach().clone()
    return found


def halve_gradients(engine: Any, extent: str | None) -> None:
    """With the calls for "full" or "local" gradients, or else with one call for all."""
    weights = list(trained(engine).values())
    if extent is None:
        offered(utils, "safe_update_full_grad_vectorized")(weights, lambda gradient, weight: gradient / 2)
        return
    write = offered(utils, f"safe_set_{extent}_grad")
    for weight in weights:
        if (gradient := getattr(utils, f"safe_get_{extent}_grad")(weight)) is not None:
            write(weight, gradient / 2)


def converted_checkpoint(folder: Path, lazily: bool) -> Tensors:
    arguments = {"lazy_mode": True} if lazily else {}
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(folder), **arguments)
    return {name: tensor.contiguous() for name, tensor in state.items()}


def make_universal(source: Path, target: Path) -> None:
    arguments = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(target),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    ds_to_universal.main(arguments)


def digest(tensors: Tensors) -> int:
    return zlib.crc32(b"".join(tensor.float().numpy().tobytes() for tensor in tensors.values()))


def _shape(weight: Any) -> torch.Size:
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def _joined(part: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The last ranks' parts are padded."""
    parts = [torch.empty_like(part) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(parts, part.detach().contiguous())
    whole = torch.cat(parts)[: shape.numel()]
    return whole.view(shape) if whole.numel() == shape.numel() else whole
