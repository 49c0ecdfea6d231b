"""What the Lightning cases share. Each gets the `Trainer` of the package under test, which has two names."""

import importlib
from pathlib import Path
from typing import Any

import torch


def package_of(trainer_class: type) -> Any:
    """`pytorch_lightning` or `lightning.pytorch`."""
    return importlib.import_module(trainer_class.__module__.partition(".trainer.")[0])


def start_trainer(lightning: Any, device: torch.device, folder: Path, **ddp_options: Any) -> Any:
    """For one epoch of DDP on the ranks that are running. It leaves each rank's loader as it is."""
    return lightning.Trainer(
        strategy=lightning.strategies.DDPStrategy(**ddp_options),
        accelerator=device.type,
        devices=torch.distributed.get_world_size(),
        max_epochs=1,
        use_distributed_sampler=False,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
