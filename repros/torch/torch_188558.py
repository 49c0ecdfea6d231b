"""To learn a stage's shapes, its first step runs the module once on made-up inputs. The module is in training
mode, so batch normalisation takes those inputs into its running statistics.
"""

import torch
from torch.distributed import pipelining

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, mean, stages_of

CASE = Case(
    id="torch-188558",
    package="torch",
    title="A pipeline's search for shapes feeds made-up inputs to BatchNorm's running statistics",
    link="https://github.com/pytorch/pytorch/pull/188558",
    kind="silent",
    when="A PipelineStage is built without its shapes, and holds BatchNorm or other buffers that a forward "
    "pass changes.",
    harm="The statistics have a batch that was never data. Where that is uninitialised memory they can turn "
    "NaN for good, which shows only in evaluation.",
    symptom=r"the statistics have one batch too many",
    found_by="pipeline",
    timeout=10,
    features=["pipeline"],
    signs=["BatchNorm1d", "BatchNorm2d", "SyncBatchNorm"],
    at_fault="torch.distributed.pipelining.stage:PipelineStage._prepare_forward_infra",
)


def check(device: torch.device, steps_before: int) -> None:
    norm = torch.nn.BatchNorm1d(1, device=device)
    widen = torch.nn.Sequential(torch.nn.Linear(1, 4, device=device), torch.nn.Unflatten(1, (1, 4)))
    module = torch.nn.Sequential(widen, norm, torch.nn.Flatten(), torch.nn.Linear(4, 1, device=device))
    stages = stages_of([module], device)
    schedule = pipelining.ScheduleGPipe(stages[0], MICRO_BATCHES, loss_fn=mean)
    for _ in range(steps_before + 1):
        norm.reset_running_stats()
        feed(schedule.step, stages, 3)
    got = norm.num_batches_tracked.item()
    assert got != MICRO_BATCHES + 1, f"the statistics have one batch too many: {got}"
    assert got == MICRO_BATCHES, f"the statistics have {got} batches, expected {MICRO_BATCHES}"


def control(rank_device: torch.device) -> None:
    check(rank_device, steps_before=1)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, steps_before=0)
