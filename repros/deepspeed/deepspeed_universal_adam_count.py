"""When ZeRO-3 loads a universal checkpoint, it gives all its groups of parameters the same tensor as Adam's
count of steps. torch's Adam adds one to each group's count in place, so the count runs ahead.
"""

from pathlib import Path
from typing import Any

import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, slope_on, start_engine, zero_settings
from distrepro_repros.deepspeed._runs import load, train
from distrepro_repros.deepspeed._universal import save_universal

CASE = Case(
    id="deepspeed-universal-adam-count",
    package="deepspeed",
    title="After a universal load, ZeRO-3's Adam counts each step once for every group",
    kind="silent",
    when="ZeRO-3 with torch's Adam or AdamW loads a universal checkpoint, and has several parameter groups "
    "or sub-groups.",
    harm="Adam's bias correction ends too early, so the updates after an early checkpoint are wrong.",
    symptom=r"both groups counted each other's step",
    component=["deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3._load_universal_checkpoint"],
    found_by="deepspeed",
    settings={"zero_optimization.stage": [3]},
    features=["zero3", "resume"],
    signs=["load_universal", "ds_to_universal"],
    at_fault="deepspeed.runtime.zero.stage3:"
    "DeepSpeedZeroOptimizer_Stage3.load_hp_checkpoint_state_from_checkpoint_dir_stage3",
)


def start(**settings: Any) -> Any:
    model = Slope([12, 12])
    optimizer = torch.optim.AdamW([{"params": [weight]} for weight in model.parameters()])
    zero = zero_settings(3, stage3_param_persistence_threshold=0)
    return start_engine(model, optimizer, zero_optimization=zero, **settings)


def check(rank: int, folder: Path, more_steps: int) -> None:
    train(engine := start(), slope_on(rank))
    universal = save_universal(engine, folder)
    load(engine := start(checkpoint={"load_universal": True}), universal)
    for _ in range(more_steps):
        train(engine, slope_on(rank))
    counts = [int(state["step"]) for state in engine.optimizer.optimizer.state.values()]
    assert counts != [3, 3], f"both groups counted each other's step: {counts}, expected [2, 2]"
    assert counts == [1 + more_steps] * 2, f"Adam's counts are {counts} after {1 + more_steps} steps"


def control(rank: int, shared_tmp_path: Path) -> None:
    check(rank, shared_tmp_path, more_steps=0)


def trigger(rank: int, shared_tmp_path: Path) -> None:
    check(rank, shared_tmp_path, more_steps=1)
