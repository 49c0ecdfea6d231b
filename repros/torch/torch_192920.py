"""Gloo's broadcast takes a tensor's address and its number of elements, and does not look at its strides.
Given one column of a matrix, it sends and overwrites the elements that follow the column's first one in
memory. NCCL refuses such a tensor, and for gloo to do so would be right too. The report shows the same for
`scatter` and `reduce`. The case always runs on gloo and the CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from distrepro.cases import Case

CASE = Case(
    id="torch-192920",
    package="torch",
    title="A gloo broadcast into a strided view writes over its neighbours",
    link="https://github.com/pytorch/pytorch/issues/192920",
    kind="silent",
    when="A CPU tensor that is not contiguous, such as a matrix's column, is broadcast over gloo.",
    harm="Most of the view keeps its old values, and elements outside it are overwritten.",
    symptom=r"AssertionError: the broadcast overwrote a contiguous run of memory",
    workaround="Broadcast a contiguous copy, and copy that back into the view.",
    features=["collectives", "unusual-calls"],
    signs=["gloo"],
)
ROW, COLUMN = (1, slice(None)), (slice(None), 1)


def check(rank: int, part: Any, broadcast: Callable[[torch.Tensor, Any], Any]) -> None:
    sent = torch.arange(1, 10).reshape(3, 3)
    matrix = sent.clone() if rank == 0 else torch.zeros_like(sent)
    expected = matrix.clone()
    expected[part] = sent[part]
    broadcast(matrix[part], dist.new_group(backend="gloo"))

    report = f"{matrix.tolist()}, expected {expected.tolist()}"
    ignoring_strides = [[0, 2, 3], [4, 0, 0], [0, 0, 0]]
    assert matrix.tolist() != ignoring_strides, (
        f"the broadcast overwrote a contiguous run of memory: {report}"
    )
    assert torch.equal(matrix, expected), f"the matrix is {report}"


def in_place(view: torch.Tensor, group: Any) -> None:
    dist.broadcast(view, src=0, group=group)


def through_a_copy(view: torch.Tensor, group: Any) -> None:
    copy = view.contiguous()
    dist.broadcast(copy, src=0, group=group)
    view.copy_(copy)


def control(rank: int) -> None:
    check(rank, ROW, in_place)


def trigger(rank: int) -> None:
    try:
        check(rank, COLUMN, in_place)
    except (RuntimeError, ValueError) as refusal:
        if "contiguous" not in str(refusal).lower():
            raise


def workaround(rank: int) -> None:
    check(rank, COLUMN, through_a_copy)
