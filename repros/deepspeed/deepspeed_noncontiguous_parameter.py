"""`deepspeed.initialize` sends rank 0's parameters to the other ranks as bytes, through
`tensor.view(torch.uint8)`. torch allows that view only if the last dimension has a stride of 1, which a
convolution's weight in the channels_last format does not have. Earlier releases send the parameter as it
is, which gloo accepts. NCCL may refuse it.
"""

import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import start_engine

CASE = Case(
    id="deepspeed-noncontiguous-parameter",
    package="deepspeed",
    title="deepspeed.initialize fails on a channels_last model",
    kind="crash",
    when="A parameter's last stride is not 1, as in a convolution in the channels_last format.",
    harm="deepspeed.initialize raises a RuntimeError, so training never starts.",
    symptom=r"RuntimeError: self\.stride\(-1\) must be 1 to view \w+ as Byte.*\nin .*\b_broadcast_model\b",
    workaround="Make every parameter contiguous before deepspeed.initialize: p.data = p.data.contiguous().",
    settings={},
    features=["zero0", "zero1", "zero2", "zero3", "pipeline"],
    signs=["channels_last"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine._broadcast_model",
)


def convolution(rank: int, layout: torch.memory_format) -> torch.nn.Conv2d:
    model = torch.nn.Conv2d(2, 2, kernel_size=2, bias=False)
    model.weight.data = (100 * rank + torch.arange(16.0)).view(2, 2, 2, 2).contiguous(memory_format=layout)
    return model


def check_start(model: torch.nn.Conv2d) -> None:
    start_engine(model)
    weights, expected = model.weight.flatten().tolist(), list(range(16))
    assert weights == expected, f"weights {weights}, expected rank 0's {expected}"


def control(rank: int) -> None:
    check_start(convolution(rank, torch.contiguous_format))


def trigger(rank: int) -> None:
    check_start(convolution(rank, torch.channels_last))


def workaround(rank: int) -> None:
    model = convolution(rank, torch.channels_last)
    for weight in model.parameters():
        weight.data = weight.data.contiguous()
    check_start(model)
