"""Steps, saves and loads an engine in a way that old and new releases accept."""

import os
from pathlib import Path
from typing import Any

import torch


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
