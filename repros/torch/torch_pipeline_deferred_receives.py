"""Messages between two ranks are matched by their order alone. `defer_pp_recv` moves each receive to just
before its use, which can put it after a later one from the same rank. A stage then takes another
micro-batch's activations, or a gradient, for its input.

The option came with: https://github.com/pytorch/pytorch/pull/178815
"""

import torch
from torch.distributed import pipelining

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, layer, mean, stages_of

CASE = Case(
    id="torch-pipeline-deferred-receives",
    package="torch",
    title="With defer_pp_recv, a pipeline stage takes the wrong message for its input",
    kind="silent",
    when="An interleaved or V-shaped schedule has defer_pp_recv=True, and its messages have one shape.",
    harm="The outputs, the losses and the gradients are wrong.",
    symptom=r"the pipeline mixed its messages up",
    component=["torch.distributed.pipelining.schedules:_defer_recv_ops"],
    world_sizes=[2],
    found_by="pipeline",
    timeout=10,
    features=["pipeline"],
    signs=["defer_pp_recv"],
    at_fault="torch.distributed.pipelining.schedules:_defer_recv_ops",
)


def check(device: torch.device, defers: bool) -> None:
    stages = stages_of([layer(device), layer(device)], device)
    kind = pipelining.ScheduleInterleavedZeroBubble
    output = feed(kind(stages, MICRO_BATCHES, loss_fn=mean, defer_pp_recv=defers).step, stages, 4.5)
    if stages[-1].is_last:
        got, expected = output.flatten().tolist(), list(range(1, MICRO_BATCHES + 1))
        assert got == expected, (
            f"the pipeline mixed its messages up: its output is {got}, expected {expected}"
        )


def control(rank_device: torch.device) -> None:
    check(rank_device, defers=False)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, defers=True)
