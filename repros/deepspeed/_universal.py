"""Saves a universal checkpoint."""

import argparse
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint import ds_to_universal

from distrepro_repros.deepspeed._runs import save


def save_universal(engine: Any, folder: Path) -> Path:
    """Returns the folder to load. Each rank converts a copy of its own, so that all meet the same errors."""
    # Early releases leave this entry to the script.
    save(engine, folder, client_state={"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}})
    converted = folder / f"rank{torch.distributed.get_rank()}"
    arguments = argparse.Namespace(
        input_folder=str(folder / "saved"),
        output_folder=str(converted / "universal"),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=False,
    )
    ds_to_universal.main(arguments)
    return converted
