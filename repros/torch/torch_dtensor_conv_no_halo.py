"""A convolution over a sharded width needs columns from the neighbouring shards. Its sharding rule asks for
the input to be redistributed, but `convolution_handler` in `_tp_conv.py` never does that. `tp_convolution`
then finds no exchange needed, and returns the local result before it reaches the check that would refuse this
kernel and stride. Each rank is left with the windows that lie inside its own shard, labelled as the whole.
Releases before 2.12 refuse that for the width, but look at no other dimension, and so do it for the height.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import DTensor, Replicate, Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import (
    counting,
    gathered,
    if_offered,
    placed,
    replicated,
    same,
    unless_refused,
)

CASE = Case(
    id="torch-dtensor-conv-no-halo",
    package="torch",
    title="A convolution of a DTensor sharded by width or height loses the windows that cross shards",
    kind="silent",
    when="A convolution with overlapping windows takes a DTensor that is sharded by width or height.",
    harm="Each rank gets only the outputs of its own shard, and those at the seams are computed nowhere.",
    symptom=r"AssertionError: each rank convolved its own shard alone",
    variants={"along": ["width", "height"]},
    workaround="Redistribute the input to Replicate, or shard it by batch, before the convolution.",
    features=["dtensor", "tensor-parallel", "unusual-calls"],
    signs=["conv1d", "conv2d", "conv3d"],
    at_fault="torch.distributed.tensor._tp_conv:convolution_handler",
    no_patch="A right result needs an exchange of edges in both passes, or a gather that takes the memory "
    "that sharding was to save.",
)


DIMS = {"height": 2, "width": 3}
REFUSAL = "for tensor parallel convolution"


def check_convolution(
    world_size: int, device: torch.device, along: str, dim: int, replicate: bool = False
) -> None:
    conv2d = torch.nn.functional.conv2d
    images = counting(device, world_size, 1, 1, 4 * world_size)
    weight, bias = counting(device, 1, 1, 1, 3), counting(device, 1)
    if along == "height":
        images, weight = images.mT.contiguous(), weight.mT.contiguous()
    sharded = placed(images, Shard(dim))
    output = conv2d(
        replicated(sharded) if replicate else sharded, placed(weight, Replicate()), placed(bias, Replicate())
    )
    assert isinstance(output, DTensor)
    expected = conv2d(images, weight, bias)

    # The parts are compared, since they need not fit the placement that the output claims.
    parts = [None] * world_size
    torch.distributed.all_gather_object(parts, output.to_local().tolist())
    each_alone = [conv2d(shard, weight, bias).tolist() for shard in images.chunk(world_size, DIMS[along])]
    assert parts != each_alone, f"each rank convolved its own shard alone: {parts} for {expected.tolist()}"
    got = gathered(output)
    assert same(got, expected), f"got {got.tolist()}, expected {expected.tolist()}"


def control(world_size: int, rank_device: torch.device, along: str) -> None:
    with if_offered(REFUSAL):  # older releases refuse overlapping windows, whatever the placement
        check_convolution(world_size, rank_device, along, dim=0)


def trigger(world_size: int, rank_device: torch.device, along: str) -> None:
    with unless_refused(REFUSAL):
        check_convolution(world_size, rank_device, along, DIMS[along])


def workaround(world_size: int, rank_device: torch.device, along: str) -> None:
    check_convolution(world_size, rank_device, along, DIMS[along], replicate=True)
