"""On several ranks, the last evaluation batch is filled up with rows from the dataset's start.
`evaluation_loop` repeats each batch's mean loss once for each row, and cuts off the entries of the added
rows. But those rows are already part of the mean that is left. Predictions and labels are cut correctly.
"""

import math
from pathlib import Path

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import Recorder, arguments

CASE = Case(
    id="transformers-eval-loss-padding",
    package="transformers",
    title="eval_loss includes the rows that pad the last batch",
    kind="silent",
    when="Trainer evaluates on several ranks, and per_device_eval_batch_size does not divide the dataset.",
    harm="eval_loss differs from one process's, most on a small dataset, which can change the best model.",
    symptom=r"eval_loss is [\d.]+, as with the first row in the last batch",
    requires=["accelerate"],
    found_by="trainer",
    workaround="Set per_device_eval_batch_size=1.",
    features=["trainer", "metrics"],
    at_fault="transformers.trainer:Trainer.evaluation_loop",
    no_patch="The model returns only its batch's mean, from which the padding cannot be taken out again.",
)


def check(folder: Path, device: torch.device, batch_size: int, leftover: int) -> None:
    losses = [float(index) for index in range(2 * torch.distributed.get_world_size() + leftover)]
    settings = {"per_device_eval_batch_size": batch_size, "label_names": ["x"], "prediction_loss_only": True}
    trainer = transformers.Trainer(Recorder(), arguments(folder, device, None, **settings))
    got = trainer.evaluate([{"x": loss} for loss in losses])["eval_loss"]
    expected = sum(losses) / len(losses)
    padded = (sum(losses[:-1]) + (losses[-1] + losses[0]) / 2) / len(losses)
    assert not math.isclose(got, padded, rel_tol=1e-5), (
        f"eval_loss is {got:.4f}, as with the first row in the last batch; expected {expected:.4f}"
    )
    assert math.isclose(got, expected, rel_tol=1e-5), f"eval_loss is {got:.4f}, expected {expected:.4f}"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, batch_size=2, leftover=0)


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, batch_size=2, leftover=1)


def workaround(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, batch_size=1, leftover=1)
