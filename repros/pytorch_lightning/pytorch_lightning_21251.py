"""With a static graph, DDP puts off the first step's all-reduce, and starts it from a hook that its `forward`
sets on the output. Under manual optimization the backward pass runs inside that `forward`, before the hook
is set. DDP stays in its first step for ever, and each rank trains on its own gradients.
"""

from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro_repros.pytorch_lightning._lightning import package_of, start_trainer

CASE = Case(
    id="pytorch-lightning-21251",
    package="pytorch-lightning",
    title="Manual optimization with static_graph never averages gradients",
    link="https://github.com/Lightning-AI/pytorch-lightning/pull/21251",
    kind="silent",
    when="A module with automatic_optimization off is trained with DDPStrategy(static_graph=True).",
    harm="Each rank trains a model of its own, and the checkpoint has seen only rank 0's data.",
    symptom=r"AssertionError: the gradients are this rank's own",
    component=["pytorch_lightning:Trainer", "lightning.pytorch:Trainer"],
    workaround="Leave `static_graph` off.",
    features=["lightning", "ddp"],
    signs=["static_graph"],
)

STEPS = 3


def check_gradients(trainer_class: type, device: torch.device, folder: Path, static_graph: bool) -> None:
    lightning, gradients = package_of(trainer_class), []
    slope, mean_slope = 2.0 * torch.distributed.get_rank() + 1, float(torch.distributed.get_world_size())

    class Slope(lightning.LightningModule):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.automatic_optimization = False
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=1.0)

        def training_step(self, batch: torch.Tensor, index: int) -> None:
            self.optimizers().zero_grad()
            self.manual_backward(slope * self.weight.sum())
            gradients.append(round(self.weight.grad.item(), 4))
            self.optimizers().step()

    start_trainer(lightning, device, folder, static_graph=static_graph).fit(Slope(), DataLoader(range(STEPS)))
    found = f"{gradients} in {STEPS} steps, expected {mean_slope} in each"
    assert slope == mean_slope or gradients != [slope] * STEPS, f"the gradients are this rank's own: {found}"
    assert gradients == [mean_slope] * STEPS, found


def control(component: type, rank_device: torch.device, shared_tmp_path: Path) -> None:
    check_gradients(component, rank_device, shared_tmp_path, static_graph=False)


def trigger(component: type, rank_device: torch.device, shared_tmp_path: Path) -> None:
    check_gradients(component, rank_device, shared_tmp_path, static_graph=True)


def workaround(component: type, rank_device: torch.device, shared_tmp_path: Path) -> None:
    control(component, rank_device, shared_tmp_path)
