"""At the end of each `step`, a schedule divides every gradient by the number of micro-batches. It divides
what earlier calls have left there too. torchtitan met this, and turned `scale_grads` off.
"""

import torch
from torch.distributed import pipelining

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, layer, mean, stages_of

CASE = Case(
    id="torch-pipeline-accumulation",
    package="torch",
    title="A pipeline schedule divides the gradients of earlier steps again",
    link="https://github.com/pytorch/torchtitan/issues/1733",
    kind="silent",
    when="schedule.step is called several times for one update, with scale_grads on as by default.",
    harm="The update is almost all the last batch's: each earlier one shrinks by the number of micro-batches "
    "at every call.",
    symptom=r"the first batch's gradient was divided again",
    found_by="pipeline",
    timeout=10,
    features=["pipeline", "accumulation"],
    at_fault="torch.distributed.pipelining.stage:_PipelineStageBase.scale_grads",
)


def check(device: torch.device, first: float) -> None:
    stages = stages_of([module := layer(device)], device)
    schedule = pipelining.ScheduleGPipe(stages[0], MICRO_BATCHES, loss_fn=mean)
    feed(schedule.step, stages, first)
    feed(schedule.step, stages, 3)
    got, expected = module.weight.grad.item(), first + 3
    is_divided = first and got == first / MICRO_BATCHES + 3
    assert not is_divided, f"the first batch's gradient was divided again: got {got}, expected {expected}"
    assert got == expected, f"the gradient is {got}, expected {expected}"


def control(rank_device: torch.device) -> None:
    check(rank_device, first=0)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, first=16)
