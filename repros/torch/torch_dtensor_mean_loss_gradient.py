"""The backward pass of `mse_loss` has no sharding rule of its own. DTensor derives one from the operation's
decomposition, in `_decompositions.py`, and then runs the operation itself on each shard. There it divides by
the shard's number of elements, not the whole tensor's. The loss is right, and its gradient is too large by
the number of shards. `smooth_l1_loss`, `huber_loss` and `binary_cross_entropy` have the same fault.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import assert_right, counting, gathered, if_offered, placed

CASE = Case(
    id="torch-dtensor-mean-loss-gradient",
    package="torch",
    title="A mean loss on a sharded DTensor has a gradient too large by the number of shards",
    kind="silent",
    when="mse_loss, smooth_l1_loss, huber_loss or binary_cross_entropy averages over a sharded DTensor.",
    harm="The gradient is multiplied by the number of shards, while the loss looks right.",
    symptom=r"AssertionError: the gradient is multiplied by the number of shards",
    variants={"loss": ["mse_loss", "binary_cross_entropy"]},
    workaround='Pass reduction="sum", and divide the loss by the number of elements yourself.',
    features=["dtensor", "tensor-parallel", "unusual-calls"],
    signs=[
        "mse_loss",
        "MSELoss",
        "smooth_l1_loss",
        "SmoothL1Loss",
        "huber_loss",
        "HuberLoss",
        "binary_cross_entropy",
        "BCELoss",
    ],
)


def check_gradient(loss: str, world_size: int, device: torch.device, reduction: str, divide: bool) -> None:
    function = getattr(torch.nn.functional, loss)
    whole = (counting(device, 2 * world_size) / (4 * world_size)).requires_grad_()
    target = torch.zeros_like(whole)
    function(whole, target, reduction="mean" if divide else reduction).backward()
    assert whole.grad is not None

    sharded = placed(whole, Shard(0)).requires_grad_()
    value = function(sharded, placed(target, Shard(0)), reduction=reduction)
    (value / sharded.numel() if divide else value).backward()
    fault = "the gradient is multiplied by the number of shards"
    assert_right(gathered(sharded.grad), whole.grad, whole.grad * world_size, fault)


def control(loss: str, world_size: int, rank_device: torch.device) -> None:
    with if_offered():
        check_gradient(loss, world_size, rank_device, "sum", divide=False)


def trigger(loss: str, world_size: int, rank_device: torch.device) -> None:
    check_gradient(loss, world_size, rank_device, "mean", divide=False)


def workaround(loss: str, world_size: int, rank_device: torch.device) -> None:
    check_gradient(loss, world_size, rank_device, "sum", divide=True)
