"""Grouping rows by length is documented as a way to sample the training data. `get_test_dataloader` uses
`_get_eval_sampler`, which then shuffles and groups the test rows too, and `predict` does not put its results
back in the dataset's order. Its metrics are right, since the labels are shuffled alike.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import arguments

CASE = Case(
    id="transformers-predict-order",
    package="transformers",
    title="Trainer.predict returns shuffled predictions when training groups rows by length",
    kind="silent",
    when="predict is called on a Trainer that has group_by_length as its sampling strategy.",
    harm="Predictions that are matched with the dataset by position belong to other rows.",
    symptom=r"predict returned the rows in the order \[",
    requires=["accelerate"],
    found_by="trainer",
    workaround="Predict with a second Trainer for the same model, whose arguments do not group by length.",
    features=["trainer", "metrics"],
    signs=["group_by_length"],
    at_fault="transformers.trainer:Trainer.get_test_dataloader",
)


class FirstToken(torch.nn.Linear):
    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": input_ids[:, 0]}


def trainer_for(model: Any, folder: Path, device: torch.device, groups_by_length: bool) -> Any:
    settings: dict[str, Any] = {"group_by_length": groups_by_length}
    if "train_sampling_strategy" in inspect.signature(transformers.TrainingArguments).parameters:
        settings = {"train_sampling_strategy": "group_by_length" if groups_by_length else "random"}
    return transformers.Trainer(model, arguments(folder, device, per_device_eval_batch_size=1, **settings))


def check(trainer: Any) -> None:
    expected = list(range(12))
    rows = [{"input_ids": [index] * (index + 1)} for index in expected]
    got = trainer.predict(rows).predictions.tolist()
    assert sorted(got) == expected, f"predict lost or repeated rows: {got}"
    assert got == expected, f"predict returned the rows in the order {got}"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(trainer_for(FirstToken(1, 1), shared_tmp_path, rank_device, groups_by_length=False))


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(trainer_for(FirstToken(1, 1), shared_tmp_path, rank_device, groups_by_length=True))


def workaround(shared_tmp_path: Path, rank_device: torch.device) -> None:
    grouping = trainer_for(FirstToken(1, 1), shared_tmp_path, rank_device, groups_by_length=True)
    check(trainer_for(grouping.model, shared_tmp_path, rank_device, groups_by_length=False))
