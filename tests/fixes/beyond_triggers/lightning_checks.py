"""The Lightning fix, on a release with the bug."""

import math

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import distrepro_fixes


class Logging(LightningModule):
    def __init__(self):
        super().__init__()
        self.total = SumMetric()

    def validation_step(self, batch, index):
        options = {"on_epoch": True, "batch_size": len(batch)}
        self.total.update(batch)
        self.log("metric", self.total, **options)
        self.log("own", batch.mean(), **options)
        self.log("double", batch.double().mean(), sync_dist=True, **options)
        for name in ("mean", "sum", "max"):
            self.log(name, getattr(batch, name)(), reduce_fx=name, sync_dist=True, **options)


def logged():
    samples = [[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0]][torch.distributed.get_rank()]
    quiet = {"logger": False, "enable_progress_bar": False, "use_distributed_sampler": False}
    trainer = Trainer(strategy="ddp", accelerator="cpu", devices=2, **quiet)
    return trainer.validate(Logging(), DataLoader(torch.tensor(samples), batch_size=2), verbose=False)[0]


def check_only_synced_means_change_until_the_fix_is_undone(folder):
    before = logged()
    with distrepro_fixes.apply("pytorch-lightning-21838"):
        fixed = logged()
    assert math.isclose(before["mean"], 28 / 6, rel_tol=1e-6), before
    assert fixed == {**before, "mean": 4.0, "double": 4.0}, fixed
    assert logged() == before
