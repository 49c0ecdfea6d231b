"""Steps, saves and loads an engine in a way that old and new releases accept."""

import os
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator


def precision_settings(precision: str) -> dict[str, Any]:
    """For "fp32", "fp16" or "bf16". With "bf16, fp32 sums", gradients are accumulated in fp32."""
    if precision == "fp16":
        # Every GPU has fp16. On a CPU torch has it too, but DeepSpeed asks for hardware that does it fast.
        kind = type(get_accelerator())
        kind.is_fp16_supported = lambda self: True
        kind.supported_dtypes = lambda self: [torch.float32, torch.bfloat16, torch.float16]
        return {"fp16": {"enabled": True, "loss_scale": 1}}
    sums = {"data_types": {"grad_accum_dtype": "fp32"}} if precision.endswith("sums") else {}
    return {"bf16": {"enabled": precision != "fp32"}, **sums}


def step(engine: Any) -> None:
    # Some releases leave ZeRO's flat weights in the autograd graph, and gloo then refuses to write to them.
    with torch.no_grad():
        engine.step()


def train(engine: Any, *inputs: Any) -> None:
    engine.backward(engine(*inputs))
    step(engine)


def save(engine: Any, folder: Path, **options: Any) -> None:
    """Returns when every rank's files are in `folder / "saved"`."""
    # Early releases count on torch.load's old default, and the case writes these files itself.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    engine.save_checkpoint(str(folder), tag="saved", **options)
    torch.distributed.barrier()


def load(engine: Any, folder: Path, **options: Any) -> None:
    loaded, _ = engine.load_checkpoint(str(folder), **options)
    assert loaded, "no checkpoint was found"
