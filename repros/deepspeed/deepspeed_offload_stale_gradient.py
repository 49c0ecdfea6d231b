"""With the optimizer on the CPU, ZeRO-1 and ZeRO-2 copy each gradient into a buffer there as it arrives. The
buffer is not cleared after a step, so a parameter that the next step does not use keeps its last gradient.
"""

from typing import Any

import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import start_engine, zero_settings
from distrepro_repros.deepspeed._runs import train

CASE = Case(
    id="deepspeed-offload-stale-gradient",
    package="deepspeed",
    title="With optimizer offload, a parameter that a step does not use gets its last gradient again",
    kind="silent",
    when="ZeRO-1 or ZeRO-2 offloads the optimizer, and some steps skip a part of the model, such as an image "
    "encoder in a batch of text or the head of another task.",
    harm="That part is updated with an old gradient in every step that skips it.",
    symptom=r"the skipped head got its last gradient again",
    variants={"stage": [1, 2]},
    found_by="deepspeed",
    settings={
        "zero_optimization.stage": [1, 2],
        "zero_optimization.offload_optimizer.device": ["cpu", "nvme"],
    },
    features=["zero2", "zero1", "offload", "unusual-model"],
    at_fault="deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.step",
)


class Heads(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.zeros(12)) for _ in range(2))

    def forward(self, uses_second: bool) -> Any:
        return self.first.sum() + (self.second.sum() if uses_second else 0)


def check(stage: int, uses: list[bool]) -> None:
    model = Heads()
    engine = start_engine(model, zero_optimization=zero_settings(stage, offload_optimizer={"device": "cpu"}))
    for uses_second in uses:
        train(engine, uses_second)
    got, expected = set(model.second.tolist()), {-sum(uses)}
    assert all(uses) or got != {-len(uses)}, f"the skipped head got its last gradient again: it is {got}"
    assert got == expected, f"the second head is {got}, expected {expected}"


def control(stage: int) -> None:
    check(stage, [True, True])


def trigger(stage: int) -> None:
    check(stage, [True, False])
