"""When the accumulation steps do not divide an epoch's batches, its last step has fewer batches than the
others. `training_step` still divides each batch's mean loss by the full `gradient_accumulation_steps`.
"""

from pathlib import Path

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import Recorder, arguments

CASE = Case(
    id="transformers-39659",
    package="transformers",
    title="An epoch's last, short accumulation window is divided by the full number of steps",
    link="https://github.com/huggingface/transformers/pull/39659",
    kind="silent",
    when="Gradient accumulation steps do not divide an epoch's batches, and the model's loss is a batch's "
    "mean.",
    harm="Each epoch's last step has too small a gradient and logs too small a loss.",
    symptom=r"the last step's gradient is 0\.5, expected 1",
    requires=["accelerate"],
    features=["trainer", "accumulation"],
    at_fault="transformers.trainer:Trainer.training_step",
)

BATCHES = 3


def check(folder: Path, device: torch.device, accumulation: int, steps: int) -> None:
    """Every row's gradient is 1, and the last step has one batch."""
    model, rows = Recorder(), [{"x": 1.0}] * (BATCHES * torch.distributed.get_world_size())
    one_epoch = arguments(folder, device, max_steps=steps, gradient_accumulation_steps=accumulation)
    transformers.Trainer(model, one_epoch, train_dataset=rows).train()
    seen = model.weights_seen
    assert len(seen) == BATCHES, f"the run took {len(seen)} batches"
    assert seen[-1] != seen[-2], "the last batch did not get a step of its own"
    first = round(seen[0] - seen[accumulation], 4)
    assert first == 1, f"even a full step's gradient is {first}, and should be 1"
    gradient = round(seen[-1] - model.weight.item(), 4)
    assert gradient == 1, f"the last step's gradient is {gradient}, expected 1"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, accumulation=1, steps=3)


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, accumulation=2, steps=2)
