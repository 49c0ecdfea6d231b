"""`amax` along a sharded dimension leaves a maximum pending. The infinity norm reduces by a maximum too, so
`common_reduction_strategy` lets it run on each rank's part first. But the norm takes absolute values, and a
large negative value that the pending maximum would have dropped becomes the result.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import DTensor, Partial

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import all_ranks, assert_right, gathered, replicated

CASE = Case(
    id="torch-dtensor-inf-norm-of-max",
    package="torch",
    title="The infinity norm of a DTensor with a pending maximum is too large",
    kind="silent",
    when='The infinity norm is taken of a Partial("max") DTensor, such as an amax, with negative parts.',
    harm="The norm is the size of a value that the tensor does not hold.",
    symptom=r"AssertionError: the norm is that of a part which is not the maximum",
    workaround="Redistribute the tensor to Replicate before you take its norm.",
    features=["dtensor", "tensor-parallel", "fsdp2", "unusual-calls"],
    signs=["amax"],
    at_fault="torch.distributed.tensor._ops._math_ops:common_reduction_strategy",
)


def check_norm(rank: int, device: torch.device, lowest: float, replicate: bool = False) -> None:
    part = torch.tensor([lowest if rank == 0 else 2.0, 1.0], device=device)
    maxima = DTensor.from_local(part, all_ranks(device), [Partial("max")])  # stands for [2, 1]
    norm = torch.linalg.vector_norm(replicated(maxima) if replicate else maxima, torch.inf)
    expected, wrong = torch.tensor([2.0, 9.0], device=device)
    assert_right(gathered(norm), expected, wrong, "the norm is that of a part which is not the maximum")


def control(rank: int, rank_device: torch.device) -> None:
    check_norm(rank, rank_device, lowest=0.0)


def trigger(rank: int, rank_device: torch.device) -> None:
    check_norm(rank, rank_device, lowest=-9.0)


def workaround(rank: int, rank_device: torch.device) -> None:
    check_norm(rank, rank_device, lowest=-9.0, replicate=True)
