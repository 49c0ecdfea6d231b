"""A model whose right weights can be worked out by hand, and an engine to train it."""

from collections.abc import Sequence
from typing import Any

import deepspeed
import torch


class Slope(torch.nn.Module):
    """One parameter for each of `sizes`, all zero. The gradient of every weight is the model's input."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        for index, size in enumerate(sizes):
            self.register_parameter(f"weight{index}", torch.nn.Parameter(torch.zeros(size)))

    def forward(self, slope: float) -> torch.Tensor:
        return slope * sum(weight.sum() for weight in self.parameters())


def filled(model: torch.nn.Module) -> list[torch.Tensor]:
    """The parameters that have elements. A release may keep the others from its optimizer."""
    return [weight for weight in model.parameters() if weight.numel()]


def slope_on(rank: int) -> int:
    """Differs by rank, and divides by the world size without rounding."""
    return int(torch.distributed.get_world_size()) * (rank + 1)


def mean_slope() -> int:
    world_size = int(torch.distributed.get_world_size())
    return sum(map(slope_on, range(world_size))) // world_size


def zero_settings(stage: int, **options: Any) -> dict[str, Any]:
    """The default buckets take gigabytes."""
    return {"stage": stage, "reduce_bucket_size": 256, "allgather_bucket_size": 256, **options}


def start_engine(model: torch.nn.Module, optimizer: Any = None, **settings: Any) -> Any:
    """Unless told otherwise it steps by minus the gradient: Adam or clipping would hide a wrong one."""
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **settings,
    }
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def weights_of(model: torch.nn.Module) -> list[float]:
    """Every weight in order, gathered first where ZeRO-3 has split them."""
    values = []
    # One at a time: of several gathers, some releases wait only for the last, which gloo may finish first.
    for weight in model.parameters():
        with deepspeed.zero.GatheredParameters([weight]):
            values += weight.flatten().tolist()
    return values
