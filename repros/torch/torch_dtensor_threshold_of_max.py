"""`amax` along a sharded dimension leaves a maximum pending. `_pointwise_ops.py` lists `threshold` among the
functions that never decrease, which may run on each rank's part before that maximum is taken. It is one only
while its replacement value is no larger than the threshold. Otherwise a part that should have lost is
replaced, and wins.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import DTensor, Partial

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import all_ranks, assert_right, gathered, if_offered, replicated

CASE = Case(
    id="torch-dtensor-threshold-of-max",
    package="torch",
    title="threshold of a DTensor with a pending maximum replaces values above the threshold",
    kind="silent",
    when='threshold takes a Partial("max") DTensor, such as an amax, and a value larger than the threshold.',
    harm="Elements above the threshold come out as the replacement value.",
    symptom=r"AssertionError: a maximum above the threshold was replaced",
    workaround="Redistribute the tensor to Replicate before you call threshold.",
    features=["dtensor", "tensor-parallel", "unusual-calls"],
    signs=["threshold"],
)


def check_threshold(rank: int, device: torch.device, value: float, replicate: bool = False) -> None:
    part = torch.tensor([0.0 if rank == 0 else 2.0, 0.0], device=device)
    maxima = DTensor.from_local(part, all_ranks(device), [Partial("max")])  # stands for [2, 0]
    got = torch.nn.functional.threshold(replicated(maxima) if replicate else maxima, 1.0, value)
    expected, wrong = torch.tensor([[2.0, value], [value, value]], device=device)
    assert_right(gathered(got), expected, wrong, "a maximum above the threshold was replaced")


def control(rank: int, rank_device: torch.device) -> None:
    with if_offered():
        check_threshold(rank, rank_device, value=0.5)


def trigger(rank: int, rank_device: torch.device) -> None:
    check_threshold(rank, rank_device, value=5.0)


def workaround(rank: int, rank_device: torch.device) -> None:
    check_threshold(rank, rank_device, value=5.0, replicate=True)
