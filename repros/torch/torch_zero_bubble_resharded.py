"""A zero-bubble schedule looks a stage's weights up in the graph before its backward pass starts. A layer
that FSDP2 has resharded after the forward pass shows its shards at that moment, and those are not in the
graph. The micro-batch then adds nothing to that layer's gradient.
"""

import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from distrepro.cases import Case
from distrepro_repros.torch._pipeline import MICRO_BATCHES, feed, layer, mean, stages_of

CASE = Case(
    id="torch-zero-bubble-resharded",
    package="torch",
    title="Under a zero-bubble schedule, FSDP2 layers that reshard after forward lose gradients",
    kind="silent",
    when="A stage has layers under fully_shard with reshard_after_forward, which is the default for inner "
    "layers, and the schedule splits the backward pass.",
    harm="Those layers train on only some of the micro-batches, or on none.",
    symptom=r"micro-batches are missing from the gradient",
    found_by="pipeline",
    timeout=10,
    features=["pipeline"],
    signs=["ScheduleInterleavedZeroBubble", "ScheduleZBVZeroBubble", "ScheduleDualPipeV"],
    at_fault="torch.distributed.pipelining.stage:_PipelineStageBase.backward_maybe_with_nosync",
)


def check(device: torch.device, reshards: bool) -> None:
    size = torch.distributed.get_world_size()
    mesh = init_device_mesh(device.type, (size, 1), mesh_dim_names=("pipe", "data"))["data"]
    layers = [fully_shard(layer(device), mesh=mesh, reshard_after_forward=reshards) for _ in range(2)]
    modules = [fully_shard(torch.nn.Sequential(each), mesh=mesh) for each in layers]
    stages = stages_of(modules, device)
    feed(pipelining.ScheduleInterleavedZeroBubble(stages, MICRO_BATCHES, loss_fn=mean).step, stages, 6)
    got = 0 if layers[1].weight.grad is None else layers[1].weight.grad.full_tensor().item()
    assert got > 5.99, f"micro-batches are missing from the gradient: it is {got}, expected 6"
    assert got < 6.01, f"the gradient is {got}, expected 6"


def control(rank_device: torch.device) -> None:
    check(rank_device, reshards=False)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, reshards=True)
