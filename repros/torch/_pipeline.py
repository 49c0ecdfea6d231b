"""A pipeline whose stages multiply by a weight of 1, so that every weight's gradient is the mean input."""

from typing import Any

import torch
from torch.distributed import pipelining

MICRO_BATCHES = 8


class Stage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """Only NCCL needs this greeting, and some releases send one that gloo cannot take."""
        return [] if self.device.type == "cpu" else list(super()._get_init_p2p_neighbors_ops())


def layer(device: torch.device) -> Any:
    made = torch.nn.Linear(1, 1, bias=False, device=device)
    torch.nn.init.ones_(made.weight)
    return made


def stages_of(modules: list[Any], device: torch.device, group: Any = None, in_a_v: bool = False) -> list[Any]:
    rank, size = torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
    count = size * len(modules)
    places = zip(modules, [rank, count - 1 - rank] if in_a_v else range(rank, count, size), strict=True)
    return [Stage(module, place, count, device, group=group) for module, place in places]


def mean(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """torch divides by the number of micro-batches only from 2.7 on."""
    return output.mean() / (1 if hasattr(pipelining.PipelineStage, "scale_grads") else MICRO_BATCHES)


def feed(call: Any, stages: list[Any], value: float) -> Any:
    """The rows differ, and their mean is `value`."""
    rows = value + torch.arange(MICRO_BATCHES, device=stages[0].device)[:, None] - (MICRO_BATCHES - 1) / 2
    return call(*[rows][: stages[0].is_first], target=rows)
