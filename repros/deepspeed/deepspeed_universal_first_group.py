"""When ZeRO-3 loads a universal checkpoint, `load_hp_checkpoint_state_from_checkpoint_dir_stage3` copies the
settings of the first saved parameter group into every group. The checkpoint has the right ones. A scheduler
sets the learning rates again at its next step, but nothing sets the weight decay again, so biases and norms
that were exempt from it decay for the rest of the run.
"""

from pathlib import Path
from typing import Any

import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, slope_on, start_engine, zero_settings
from distrepro_repros.deepspeed._runs import load, train
from distrepro_repros.deepspeed._universal import save_universal

CASE = Case(
    id="deepspeed-universal-first-group",
    package="deepspeed",
    title="A universal checkpoint gives all of ZeRO-3's groups the first one's learning rate and decay",
    kind="silent",
    when="ZeRO-3 loads a universal checkpoint, and the optimizer's parameter groups have different settings.",
    harm="Every group goes on with the first group's learning rate and weight decay.",
    symptom=r"AssertionError: every group got the first one's settings",
    component=["deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3._load_universal_checkpoint"],
    workaround="After load_checkpoint, set each parameter group's lr, weight_decay and other settings again.",
    found_by="deepspeed",
    settings={"zero_optimization.stage": [3]},
    features=["zero3", "resume"],
    signs=["load_universal", "ds_to_universal"],
    at_fault="deepspeed.runtime.zero.stage3:"
    "DeepSpeedZeroOptimizer_Stage3.load_hp_checkpoint_state_from_checkpoint_dir_stage3",
)

Groups = list[dict[str, float]]
GROUPS = [{"lr": 0.5, "weight_decay": 0.25}, {"lr": 0.125, "weight_decay": 0.0}]


def start(groups: Groups, **settings: Any) -> Any:
    model = Slope([12 for _ in groups])
    pairs = zip(model.parameters(), groups, strict=True)
    optimizer = torch.optim.AdamW([{"params": [weight], **group} for weight, group in pairs])
    zero = zero_settings(3, stage3_param_persistence_threshold=0)
    return start_engine(model, optimizer, zero_optimization=zero, **settings)


def resume(rank: int, folder: Path, groups: Groups) -> Any:
    engine = start(groups)
    train(engine, slope_on(rank))
    universal = save_universal(engine, folder)
    engine = start(groups, checkpoint={"load_universal": True})
    load(engine, universal)
    return engine.optimizer


def check_groups(optimizer: Any, expected: Groups) -> None:
    groups = [{name: group[name] for name in ("lr", "weight_decay")} for group in optimizer.param_groups]
    found = f"groups {groups}, expected {expected}"
    is_copied = groups != expected and groups == [expected[0]] * 2
    assert not is_copied, f"every group got the first one's settings: {found}"
    assert groups == expected, found


def control(rank: int, shared_tmp_path: Path) -> None:
    alike = [GROUPS[0]] * 2
    try:
        optimizer = resume(rank, shared_tmp_path, alike)
    except RuntimeError as error:
        # Such a converter looks for the second group's weights past the end of the first's.
        if "exceeds dimension size" in str(error):
            raise AssertionError("it cannot even convert a ZeRO-3 checkpoint of several groups") from error
        raise
    check_groups(optimizer, alike)


def trigger(rank: int, shared_tmp_path: Path) -> None:
    check_groups(resume(rank, shared_tmp_path, GROUPS), GROUPS)


def workaround(rank: int, shared_tmp_path: Path) -> None:
    optimizer = resume(rank, shared_tmp_path, GROUPS)
    for group, settings in zip(optimizer.param_groups, GROUPS, strict=True):
        group.update(settings)
    check_groups(optimizer, GROUPS)
