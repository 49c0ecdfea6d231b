"""DTensor takes an operation to be in place if its name ends in an underscore, and then returns the first
argument instead of the result. The operators `<<` and `>>` are named `aten::__lshift__` and
`aten::__rshift__`. So the shift is computed and thrown away, whatever the placement.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import assert_right, counting, gathered, placed

CASE = Case(
    id="torch-dtensor-shift-returns-input",
    package="torch",
    title="<< and >> on a DTensor return it unshifted",
    kind="silent",
    when="A DTensor is shifted with << or >>, as in packing or unpacking quantised weights.",
    harm="The result is the input itself.",
    symptom=r"AssertionError: the values came back unshifted",
    variants={"direction": ["left", "right"]},
    workaround="Call torch.bitwise_left_shift or torch.bitwise_right_shift in place of the operator.",
    found_by="dtensor",
    features=["dtensor", "tensor-parallel", "fsdp2", "unusual-calls"],
)


def check_shift(direction: str, world_size: int, device: torch.device, spelling: str) -> None:
    whole = 4 * counting(device, 2 * world_size).long()
    bits: torch.Tensor = placed(whole, Shard(0))
    if spelling == "operator":
        bits = bits << 2 if direction == "left" else bits >> 2
    else:
        function = torch.bitwise_left_shift if direction == "left" else torch.bitwise_right_shift
        bits = function(bits, 2)
    expected = whole * 4 if direction == "left" else whole // 4
    assert_right(gathered(bits), expected, whole, "the values came back unshifted")


def control(direction: str, world_size: int, rank_device: torch.device) -> None:
    check_shift(direction, world_size, rank_device, "function")


def trigger(direction: str, world_size: int, rank_device: torch.device) -> None:
    check_shift(direction, world_size, rank_device, "operator")


def workaround(direction: str, world_size: int, rank_device: torch.device) -> None:
    check_shift(direction, world_size, rank_device, "function")
