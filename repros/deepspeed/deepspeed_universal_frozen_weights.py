"""For a universal checkpoint, `_load_checkpoint` skips the model's saved state and lets the optimizer
restore the weights. The optimizer holds only trained parameters, so the frozen ones keep whatever the new
model was built with, and no warning says so. An ordinary load of the same checkpoint restores them.
"""

from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from distrepro.cases import Case, NotOffered
from distrepro_repros._deepspeed import Slope, slope_on, start_engine, weights_of, zero_settings
from distrepro_repros.deepspeed._runs import load, train
from distrepro_repros.deepspeed._universal import save_universal

CASE = Case(
    id="deepspeed-universal-frozen-weights",
    package="deepspeed",
    title="A universal checkpoint does not restore frozen weights",
    kind="silent",
    when="A model with frozen parameters loads a universal checkpoint, and was not built with their values.",
    harm="The frozen layers keep their initial weights, so the resumed model is not the one that was saved.",
    symptom=r"AssertionError: the frozen parameter kept the new model's weights",
    variants={"stage": [2, 3]},
    workaround=(
        "Load the weights into the model before deepspeed.initialize, for example from zero_to_fp32's "
        "export of the original ZeRO-2 or ZeRO-3 checkpoint."
    ),
    found_by="deepspeed",
    settings={},
    features=["zero1", "zero2", "zero3", "resume", "frozen-weights"],
    signs=["load_universal", "ds_to_universal"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine._load_checkpoint",
    no_patch="The frozen weights lie in files that are split by the saved run's stage and parallelism, so "
    "a patch would be a second converter.",
)

SIZE = 24


def start(model: Slope, stage: int, frozen: bool, **settings: Any) -> Any:
    next(model.parameters()).requires_grad = not frozen
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.5)
    zero = zero_settings(stage, stage3_param_persistence_threshold=0)
    return start_engine(model, optimizer, zero_optimization=zero, **settings)


def check_resume(rank: int, folder: Path, stage: int, frozen: bool, loads_export: bool = False) -> None:
    saved, resumed = Slope([SIZE, SIZE]), Slope([SIZE, SIZE])
    for weight in saved.parameters():
        torch.nn.init.constant_(weight, 8.0)
    engine = start(saved, stage, frozen)
    train(engine, slope_on(rank))
    universal = save_universal(engine, folder)
    if loads_export:
        resumed.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(str(folder)))
    load(start(resumed, stage, frozen, checkpoint={"load_universal": True}), universal)
    weights, expected = weights_of(resumed), weights_of(saved)
    found = f"weights {weights}, expected {expected}"
    assert weights != [0.0] * SIZE + expected[SIZE:], (
        f"the frozen parameter kept the new model's weights: {found}"
    )
    assert weights == expected, found


def control(rank: int, shared_tmp_path: Path, stage: int) -> None:
    if stage == 3 and not hasattr(DeepSpeedZeroOptimizer_Stage3, "_load_universal_checkpoint"):
        raise NotOffered("this release's ZeRO-3 has no universal checkpoints")
    check_resume(rank, shared_tmp_path, stage, frozen=False)


def trigger(rank: int, shared_tmp_path: Path, stage: int) -> None:
    check_resume(rank, shared_tmp_path, stage, frozen=True)


def workaround(rank: int, shared_tmp_path: Path, stage: int) -> None:
    check_resume(rank, shared_tmp_path, stage, frozen=True, loads_export=True)
