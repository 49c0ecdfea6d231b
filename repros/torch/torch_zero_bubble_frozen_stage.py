"""A zero-bubble schedule finds a stage's weights by walking the graph from the stage's inputs. After a stage
that is frozen, the inputs need no gradient and are not in the graph. The walk then finds no weight, and the
second half of the backward pass computes nothing.
"""

import torch
from torch.distributed import pipelining

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, layer, mean, stages_of

CASE = Case(
    id="torch-zero-bubble-frozen-stage",
    package="torch",
    title="Under a zero-bubble schedule, the stage after a frozen one gets no gradients",
    kind="silent",
    when="The first stages of a pipeline are wholly frozen, and the schedule splits the backward pass.",
    harm="The first stage that should train never does.",
    symptom=r"a stage that should train has no gradient",
    found_by="pipeline",
    timeout=10,
    features=["pipeline", "frozen-weights"],
    signs=["ScheduleInterleavedZeroBubble", "ScheduleZBVZeroBubble", "ScheduleDualPipeV"],
    at_fault="torch.distributed.pipelining._backward:get_param_groups",
)


def check(rank: int, device: torch.device, freezes: bool) -> None:
    modules = [layer(device).requires_grad_(not (freezes and rank == 0)), layer(device)]
    stages = stages_of(modules, device)
    feed(pipelining.ScheduleInterleavedZeroBubble(stages, MICRO_BATCHES, loss_fn=mean).step, stages, 3)
    for weight in (each.weight for each in modules if each.weight.requires_grad):
        assert weight.grad is not None, "a stage that should train has no gradient"
        assert weight.grad.item() == 3, f"the gradient is {weight.grad.item()}, expected 3"


def control(rank: int, rank_device: torch.device) -> None:
    check(rank, rank_device, freezes=False)


def trigger(rank: int, rank_device: torch.device) -> None:
    check(rank, rank_device, freezes=True)
