"""To learn a stage's shapes, its first step calls the DDP wrapper with gradients on and outside `no_sync`.
DDP then expects to reduce in the next backward pass, and notes each parameter's turn both there and in the
step's last one. When it rebuilds its buckets in the second step, it has twice as many turns as parameters.
"""

import torch
from torch.distributed import pipelining

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, layer, mean, stages_of

CASE = Case(
    id="torch-pipeline-ddp-second-step",
    package="torch",
    title="A pipeline stage in DDP fails in its second step",
    kind="crash",
    when="A PipelineStage that is built without its shapes holds a DistributedDataParallel module.",
    harm="The second step raises an internal assertion of DDP's reducer.",
    symptom=r"rebuilt parameter indices size is not same as original model parameters size",
    found_by="pipeline",
    timeout=10,
    features=["pipeline"],
    signs=["DistributedDataParallel"],
    at_fault="torch.distributed.pipelining.stage:PipelineStage._forward_metadata_inference",
)


def check(device: torch.device, steps: int) -> None:
    alone, _ = torch.distributed.new_subgroups(1)
    module = torch.nn.parallel.DistributedDataParallel(layer(device), process_group=alone)
    stages = stages_of([module], device)
    schedule = pipelining.ScheduleGPipe(stages[0], MICRO_BATCHES, loss_fn=mean)
    for _ in range(steps):
        module.zero_grad()
        try:
            feed(schedule.step, stages, 3)
        except RuntimeError as error:  # the stage's own error only lists the arguments
            raise (error.__cause__ or error) from None
        assert module.module.weight.grad == 3, f"the gradient is {module.module.weight.grad}, expected 3"


def control(rank_device: torch.device) -> None:
    check(rank_device, steps=1)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, steps=3)
