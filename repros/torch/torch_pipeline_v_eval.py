"""`eval` runs a schedule's usual actions, and each backward pass returns at once. Where two stages in a row
are on one rank, as at the turn of a V, the schedule still tries to hand the gradient from one to the other.
"""

import torch
from torch.distributed import pipelining

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, layer, mean, stages_of

CASE = Case(
    id="torch-pipeline-v-eval",
    package="torch",
    title="A V-shaped pipeline schedule cannot evaluate",
    kind="crash",
    when="schedule.eval is called on ScheduleZBVZeroBubble or ScheduleDualPipeV.",
    harm="The first validation raises AssertionError.",
    symptom=r"can't steal_bwd_input if this stage doesn't have backward",
    component=["torch.distributed.pipelining:ScheduleZBVZeroBubble.eval"],
    found_by="pipeline",
    timeout=10,
    features=["pipeline", "metrics"],
    signs=["ScheduleZBVZeroBubble", "ScheduleDualPipeV", "ZBVZeroBubble", "DualPipeV"],
    at_fault="torch.distributed.pipelining.stage:_PipelineStageBase.get_local_bwd_output",
)


def check(device: torch.device, method: str) -> None:
    stages = stages_of([layer(device), layer(device)], device, in_a_v=True)
    schedule = pipelining.ScheduleZBVZeroBubble(stages, MICRO_BATCHES, loss_fn=mean)
    output = feed(getattr(schedule, method), stages, 3)
    assert not stages[-1].is_last or output.mean() == 3, f"the mean output is {output.mean()}, expected 3"


def control(rank_device: torch.device) -> None:
    check(rank_device, "step")


def trigger(rank_device: torch.device) -> None:
    check(rank_device, "eval")
