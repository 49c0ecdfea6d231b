"""A schedule prepares its stages' buffers once, at its first call. One without a loss prepares them to need
no gradient. A training schedule on the same stages does not notice, and from then on sends zeros back in
place of gradients.

Related, for one schedule: https://github.com/pytorch/pytorch/issues/162822
"""

import torch
from torch.distributed import pipelining

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, layer, mean, stages_of

CASE = Case(
    id="torch-pipeline-second-schedule",
    package="torch",
    title="After an evaluation with a second schedule, only the last pipeline stage trains",
    kind="silent",
    when="Stages serve both a training schedule and one without loss_fn, whose first call comes after the "
    "first training step.",
    harm="Every stage but the last gets gradients of zero for the rest of the run. Before torch 2.12, "
    "the next step raises.",
    symptom=r"the gradient is zero after the evaluation|has gradients None and is expecting to send",
    found_by="pipeline",
    timeout=10,
    features=["pipeline", "metrics"],
    at_fault="torch.distributed.pipelining.schedules:_PipelineSchedule._initialize_pp_stages",
)


def check(device: torch.device, evaluates: bool) -> None:
    stages = stages_of([module := layer(device)], device)
    training = pipelining.ScheduleGPipe(stages[0], MICRO_BATCHES, loss_fn=mean)
    feed(training.step, stages, 3)
    module.zero_grad()
    if evaluates:
        with torch.no_grad():
            feed(pipelining.ScheduleGPipe(stages[0], MICRO_BATCHES).step, stages, 5)
    feed(training.step, stages, 3)
    assert module.weight.grad.item() != 0, "the gradient is zero after the evaluation, expected 3"
    assert module.weight.grad.item() == 3, f"the gradient is {module.weight.grad.item()}, expected 3"


def control(rank_device: torch.device) -> None:
    check(rank_device, evaluates=False)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, evaluates=True)
