"""ZeRO-1 averages gradients only in a step's last backward pass. With `overlap_comm` it leaves that to each
parameter's gradient hook, and `reduce_gradients` skips its walk over all parameters. A parameter that only
earlier micro-batches used has a gradient, but its hook does not fire. The rank that owns it updates it with
its own gradient and sends the result to the others, so the replicas still agree.
"""

import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import mean_slope, slope_on, start_engine, zero_settings
from distrepro_repros.deepspeed._runs import train

CASE = Case(
    id="deepspeed-zero1-overlap-unreduced",
    package="deepspeed",
    title="ZeRO-1 with overlap_comm does not average a gradient that the last micro-batch lacks",
    kind="silent",
    when="With ZeRO-1, overlap_comm and gradient accumulation, a step's last micro-batch skips a parameter "
    "that others used, as it may an expert.",
    harm="That parameter learns from one rank's data only.",
    symptom=r"AssertionError: the branch got only the last rank's gradient",
    workaround="Set overlap_comm to false.",
    settings={"zero_optimization.stage": [1], "zero_optimization.overlap_comm": [True]},
    features=["zero1", "accumulation", "unusual-model"],
    signs=["overlap_comm"],
    at_fault="deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.reduce_gradients",
)


class Branching(torch.nn.Module):
    def __init__(self, world_size: int) -> None:
        super().__init__()
        # The branch is exactly the last rank's partition.
        self.trunk = torch.nn.Parameter(torch.zeros(4 * (world_size - 1)))
        self.branch = torch.nn.Parameter(torch.zeros(4))

    def forward(self, slope: float, takes_branch: bool) -> torch.Tensor:
        return slope * (self.trunk.sum() + self.branch.sum() if takes_branch else self.trunk.sum())


def check_step(rank: int, world_size: int, takes_branch: list[bool], overlap_comm: bool) -> None:
    model = Branching(world_size)
    zero = zero_settings(1, overlap_comm=overlap_comm)
    engine = start_engine(model, gradient_accumulation_steps=2, zero_optimization=zero)
    for takes in takes_branch:
        train(engine, 2 * slope_on(rank), takes)
    weights, expected = model.branch.tolist(), -1.0 * mean_slope()
    found = f"weights {weights}, expected all {expected}"
    assert weights != [-slope_on(world_size - 1)] * 4, (
        f"the branch got only the last rank's gradient: {found}"
    )
    assert weights == [expected] * 4, found


def control(rank: int, world_size: int) -> None:
    check_step(rank, world_size, [False, True], overlap_comm=True)


def trigger(rank: int, world_size: int) -> None:
    check_step(rank, world_size, [True, False], overlap_comm=True)


def workaround(rank: int, world_size: int) -> None:
    check_step(rank, world_size, [True, False], overlap_comm=False)
