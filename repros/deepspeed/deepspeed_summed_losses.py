"""Each forward pass hooks its output, and each hook tells the optimizer that a backward pass has begun. After
one backward pass over two outputs, the count is two. The engine takes that for a pass that was interrupted,
and skips the work that hands the gradients to the optimizer.
"""

from typing import Any

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, start_engine, weights_of, zero_settings
from distrepro_repros.deepspeed._runs import precision_settings, step

CASE = Case(
    id="deepspeed-summed-losses",
    package="deepspeed",
    title="loss.backward() on the sum of two forward passes updates nothing",
    kind="silent",
    when="ZeRO-1 runs in bf16 with fp32 accumulation, a loss joins two forward passes, as a contrastive or "
    "preference loss does, and the script calls backward on the tensor.",
    harm="The weights never change.",
    symptom=r"the step changed nothing",
    component=["deepspeed:DeepSpeedEngine.scale"],
    workaround="Call engine.backward(loss).",
    found_by="deepspeed",
    settings={
        "zero_optimization.stage": [1],
        "bf16.enabled": [True],
        "data_types.grad_accum_dtype": ["fp32"],
    },
    features=["zero1", "mixed-precision", "unusual-calls"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine._backward_post_hook",
    no_patch="The engine cannot tell this pass from an interrupted one, whose gradients it must not use.",
)


def check(passes: int, backward: Any) -> None:
    model = Slope([12])
    engine = start_engine(model, zero_optimization=zero_settings(1), **precision_settings("bf16, fp32 sums"))
    backward(engine, sum(engine(1) for _ in range(passes)))
    step(engine)
    got = set(weights_of(model))
    assert got != {0}, f"the step changed nothing, and should have given {-passes}"
    assert got == {-passes}, f"the weights are {got}, expected {-passes}"


def control() -> None:
    check(1, lambda engine, loss: loss.backward())


def trigger() -> None:
    check(2, lambda engine, loss: loss.backward())


def workaround() -> None:
    check(2, lambda engine, loss: engine.backward(loss))
