"""With the optimizer offloaded, ZeRO-2 adds up a step's gradients on the host, and loses some in two
ways. From 0.15.2 only the first backward pass is stored there, so with three or more accumulation steps every
pass between the first and the last is lost. And nothing is stored unless `gradient_accumulation_steps` is
above 1: a script that leaves it at 1, and marks the end of each step with
`set_gradient_accumulation_boundary`, keeps only its last pass.
"""

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, mean_slope, slope_on, start_engine, weights_of, zero_settings
from distrepro_repros.deepspeed._runs import step

CASE = Case(
    id="deepspeed-7981",
    package="deepspeed",
    title="Gradient accumulation with optimizer offload loses backward passes",
    link="https://github.com/deepspeedai/DeepSpeed/pull/7981",
    kind="silent",
    when="ZeRO-2 has offload_optimizer, and gradient accumulation over several micro-batches.",
    harm="The gradients of earlier backward passes are lost, so part of the data is never learned.",
    symptom=r"AssertionError: only the (first and )?last backward pass counted",
    variants={"steps": ["configured", "by hand"]},
    settings={
        "zero_optimization.stage": [1, 2],
        "zero_optimization.offload_optimizer.device": ["cpu", "nvme"],
    },
    features=["zero2", "offload", "accumulation"],
    at_fault="deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.copy_grads_in_partition",
)

SIZE = 24


def train_one_step(rank: int, factors: list[int], steps: str) -> list[float]:
    model, count = Slope([SIZE]), len(factors) if steps == "configured" else 1
    zero = zero_settings(2, offload_optimizer={"device": "cpu", "pin_memory": False})
    engine = start_engine(model, gradient_accumulation_steps=count, zero_optimization=zero)
    for number, factor in enumerate(factors, start=1):
        if steps == "by hand":
            engine.set_gradient_accumulation_boundary(number == len(factors))
        engine.backward(engine(count * factor * slope_on(rank)))
        if steps == "configured" or number == len(factors):
            step(engine)
    return weights_of(model)


def control(rank: int) -> None:
    weights, expected = train_one_step(rank, [15], "configured"), -15.0 * mean_slope()
    assert weights == [expected] * SIZE, f"weights {weights}, expected all {expected}"


def trigger(rank: int, steps: str) -> None:
    weights, expected = train_one_step(rank, [1, 2, 4, 8], steps), -15.0 * mean_slope()
    found = f"weights {weights}, expected all {expected}"
    assert weights != [-9.0 * mean_slope()] * SIZE, f"only the first and last backward pass counted: {found}"
    assert weights != [-8.0 * mean_slope()] * SIZE, f"only the last backward pass counted: {found}"
    assert weights == [expected] * SIZE, found
