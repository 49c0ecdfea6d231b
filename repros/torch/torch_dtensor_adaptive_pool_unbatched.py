"""The rule for the backward pass of `adaptive_avg_pool2d`, `interp_pool_1out_2in_strategy`, lets dimensions 0
and 1 stay sharded, taking them for the batch and the channels. In an image without a batch dimension, 1 is
the height. Each rank then fits the pooling windows to its own rows, which are other windows than the forward
pass used unless the shards happen to end where windows do.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import assert_right, counting, gathered, if_offered, placed

CASE = Case(
    id="torch-dtensor-adaptive-pool-unbatched",
    package="torch",
    title="adaptive_avg_pool2d of an unbatched DTensor sharded by height has a wrong gradient",
    kind="silent",
    when="adaptive_avg_pool2d takes a (C, H, W) DTensor sharded by height, with windows across shards.",
    harm="The output is right, and the input's gradient is spread over the wrong rows.",
    symptom=r"AssertionError: the gradient is that of pooling each shard alone",
    workaround="Add a batch dimension with unsqueeze(0) before pooling.",
    features=["dtensor", "tensor-parallel", "unusual-calls"],
    signs=["adaptive_avg_pool2d", "AdaptiveAvgPool2d"],
    at_fault="torch.distributed.tensor._ops._math_ops:interp_pool_1out_2in_strategy",
)


def gradient(image: torch.Tensor, rows: int, add_batch: bool = False) -> torch.Tensor:
    image = image.detach().requires_grad_()
    pooled = torch.nn.functional.adaptive_avg_pool2d(image.unsqueeze(0) if add_batch else image, (rows, 2))
    return torch.autograd.grad(pooled.sum(), image)[0]


def check_gradient(world_size: int, device: torch.device, dim: int, add_batch: bool = False) -> None:
    image = counting(device, world_size, 3 * world_size - 1, 2)  # the last shard of the height is shorter
    got = gathered(gradient(placed(image, Shard(dim)), world_size, add_batch))
    each_alone = torch.cat([gradient(shard, 1) for shard in image.chunk(world_size, 1)], 1)
    fault = "the gradient is that of pooling each shard alone"
    assert_right(got, gradient(image, world_size), each_alone, fault)


def control(world_size: int, rank_device: torch.device) -> None:
    with if_offered():
        check_gradient(world_size, rank_device, dim=0)


def trigger(world_size: int, rank_device: torch.device) -> None:
    check_gradient(world_size, rank_device, dim=1)


def workaround(world_size: int, rank_device: torch.device) -> None:
    check_gradient(world_size, rank_device, dim=1, add_batch=True)
