"""With the optimizer offloaded, ZeRO-2 adds gradients up on the host only if `gradient_accumulation_steps`
is above 1. A script that leaves it at 1 and marks the end of each step itself, with
`set_gradient_accumulation_boundary`, keeps the gradient of its last backward pass and loses the others.
From 0.15.2 the same code also loses every pass between a step's first and last, with any number of
accumulation steps. The fix mends both.
"""

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, mean_slope, slope_on, start_engine, weights_of, zero_settings
from distrepro_repros.deepspeed._runs import step

CASE = Case(
    id="deepspeed-7981",
    package="deepspeed",
    title="ZeRO-2 with optimizer offload keeps only a step's last backward pass",
    link="https://github.com/deepspeedai/DeepSpeed/pull/7981",
    kind="silent",
    when="ZeRO-2 with optimizer offload and several backward passes a step.",
    harm="The gradients of earlier backward passes are lost, so part of the data is never learned.",
    symptom=r"AssertionError: only the last backward pass counted",
    settings={
        "zero_optimization.stage": [1, 2],
        "zero_optimization.offload_optimizer.device": ["cpu", "nvme"],
    },
)

SIZE = 24


def train_one_step(rank: int, factors: list[int]) -> list[float]:
    model = Slope([SIZE])
    offload = {"device": "cpu", "pin_memory": False}
    engine = start_engine(model, zero_optimization=zero_settings(2, offload_optimizer=offload))
    for count, factor in enumerate(factors, start=1):
        engine.set_gradient_accumulation_boundary(count == len(factors))
        engine.backward(engine(factor * slope_on(rank)))
    step(engine)
    return weights_of(model)


def control(rank: int) -> None:
    weights, expected = train_one_step(rank, [7]), -7.0 * mean_slope()
    assert weights == [expected] * SIZE, f"weights {weights}, expected all {expected}"


def trigger(rank: int) -> None:
    weights, expected = train_one_step(rank, [1, 2, 4]), -7.0 * mean_slope()
    found = f"weights {weights}, expected all {expected}"
    assert weights != [-4.0 * mean_slope()] * SIZE, f"only the last backward pass counted: {found}"
    assert weights == [expected] * SIZE, found
