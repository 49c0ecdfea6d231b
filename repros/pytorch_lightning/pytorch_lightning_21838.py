"""For an epoch's mean, Lightning averages the weighted sum over the ranks, and divides it by their average
number of samples. That number is kept in an integer tensor, so its average is rounded down, and the mean
comes out too large.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from distrepro.cases import Case
from distrepro_repros.pytorch_lightning._lightning import package_of, start_trainer

CASE = Case(
    id="pytorch-lightning-21838",
    package="pytorch-lightning",
    title="A synced epoch mean is too large when the ranks' sample counts differ",
    link="https://github.com/Lightning-AI/pytorch-lightning/issues/21838",
    kind="silent",
    when="A mean is logged with on_epoch and sync_dist, and the number of ranks does not divide the samples.",
    harm="Logged metrics are too large, most of all with many ranks and a small validation set.",
    symptom=r"AssertionError: the number of samples was rounded down",
    component=["pytorch_lightning:Trainer", "lightning.pytorch:Trainer"],
    workaround="Log a torchmetrics `MeanMetric`, updated with the batch's size as its weight.",
    features=["lightning", "metrics"],
    signs=["sync_dist"],
    at_fault="pytorch_lightning.trainer.connectors.logger_connector.result:_ResultMetric.compute",
)

SCORE = 0.5


def check_mean_score(
    trainer_class: type, device: torch.device, folder: Path, counts: list[int], by_metric: bool = False
) -> None:
    """Each rank validates one batch, with its entry of `counts` as the size."""
    lightning = package_of(trainer_class)

    class Scorer(lightning.LightningModule):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.mean = MeanMetric()

        def validation_step(self, batch: torch.Tensor, index: int) -> None:
            score: Any = SCORE
            if by_metric:
                self.mean.update(SCORE, weight=len(batch))
                score = self.mean
            self.log("score", score, on_epoch=True, sync_dist=True, batch_size=len(batch))

    count = counts[torch.distributed.get_rank()]
    loader = DataLoader(range(count), batch_size=count)
    (logged,) = start_trainer(lightning, device, folder).validate(Scorer(), loader, verbose=False)
    mean, usual_count = logged["score"], sum(counts) / len(counts)
    found = f"the mean is {mean}, and every sample's score is {SCORE}"
    if not math.isclose(mean, SCORE, rel_tol=1e-5):
        rounded = math.isclose(mean, SCORE * usual_count / math.floor(usual_count), rel_tol=1e-5)
        raise AssertionError(f"the number of samples was rounded down: {found}" if rounded else found)


def uneven(world_size: int) -> list[int]:
    return [3] + [2] * (world_size - 1)


def control(component: type, rank_device: torch.device, shared_tmp_path: Path, world_size: int) -> None:
    check_mean_score(component, rank_device, shared_tmp_path, [2] * world_size)


def trigger(component: type, rank_device: torch.device, shared_tmp_path: Path, world_size: int) -> None:
    check_mean_score(component, rank_device, shared_tmp_path, uneven(world_size))


def workaround(component: type, rank_device: torch.device, shared_tmp_path: Path, world_size: int) -> None:
    check_mean_score(component, rank_device, shared_tmp_path, uneven(world_size), by_metric=True)
