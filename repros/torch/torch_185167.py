"""Over a sharded batch, each rank takes the mean of its own losses, and `nll_loss_forward_strategy` leaves
the average of those means pending. That is right only if every rank divides by the same number. With class
weights, or with targets that `ignore_index` leaves out, they do not. `cross_entropy` ends in the same
operation. The backward pass adds up the ranks' divisors, so the gradient is right.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import counting, gathered, placed, same

CASE = Case(
    id="torch-185167",
    package="torch",
    title="nll_loss over a sharded batch averages the ranks' means",
    link="https://github.com/pytorch/pytorch/issues/185167",
    kind="silent",
    when="nll_loss or cross_entropy has class weights or ignored targets, and a DTensor sharded by batch.",
    harm="The loss has a wrong value, in which the samples of a rank with little weight count too much.",
    symptom=r"AssertionError: the loss is the mean of the ranks' means",
    variants={"uneven_by": ["weight", "ignore_index"]},
    workaround='Pass reduction="sum", and divide by the total weight of the targets that are not ignored.',
    features=["dtensor", "tensor-parallel", "metrics"],
    signs=["nll_loss", "cross_entropy", "CrossEntropyLoss"],
    at_fault="torch.distributed.tensor._ops._math_ops:nll_loss_forward_strategy",
)


IGNORED = -100


def reduced(loss: DTensor) -> torch.Tensor:
    """Older releases of gloo cannot average, so a pending average is taken here."""
    if loss.placements != (Partial("avg"),):
        return gathered(loss)
    total = loss.to_local().clone()
    torch.distributed.all_reduce(total)
    return total / loss.device_mesh.size()


def check_loss(uneven_by: str, world_size: int, device: torch.device, reduction: str) -> None:
    nll_loss = torch.nn.functional.nll_loss
    scores = -counting(device, 2 * world_size, 2)
    target = torch.ones(2 * world_size, dtype=torch.long, device=device)
    target[0] = IGNORED if uneven_by == "ignore_index" else 0  # the first rank's targets weigh less
    weight = torch.tensor([1.0, 9.0], device=device) if uneven_by == "weight" else None

    loss = nll_loss(
        placed(scores, Shard(0)),
        placed(target, Shard(0)),
        None if weight is None else placed(weight, Replicate()),
        reduction=reduction,
    )
    assert isinstance(loss, DTensor)
    got = reduced(loss)
    if reduction == "sum":
        kept = target[target != IGNORED]
        got = got / (len(kept) if weight is None else weight[kept].sum())

    expected = nll_loss(scores, target, weight)
    means = [nll_loss(*shard, weight) for shard in zip(scores.split(2), target.split(2), strict=True)]
    values = f"got {got.item()}, expected {expected.item()}"
    if uneven_by:
        assert not same(got, torch.stack(means).mean()), f"the loss is the mean of the ranks' means: {values}"
    assert same(got, expected), values


def control(world_size: int, rank_device: torch.device) -> None:
    check_loss("", world_size, rank_device, "mean")


def trigger(uneven_by: str, world_size: int, rank_device: torch.device) -> None:
    check_loss(uneven_by, world_size, rank_device, "mean")


def workaround(uneven_by: str, world_size: int, rank_device: torch.device) -> None:
    check_loss(uneven_by, world_size, rank_device, "sum")
