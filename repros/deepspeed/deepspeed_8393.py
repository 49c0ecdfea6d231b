"""`engine.backward` multiplies the loss by the loss scale only if the optimizer is one of ZeRO's. Without
ZeRO, fp16 goes through another wrapper, whose `step` still divides the gradients by that scale. It is 65536
by default, and a dynamic scale only grows, since such small gradients never overflow. Adam hides a part of
the harm, until the gradients are as small as its epsilon.
"""

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, mean_slope, slope_on, start_engine, weights_of, zero_settings
from distrepro_repros.deepspeed._runs import precision_settings, train

CASE = Case(
    id="deepspeed-8393",
    package="deepspeed",
    title="fp16 without ZeRO divides the gradients by a loss scale that it never applied",
    link="https://github.com/deepspeedai/DeepSpeed/pull/8393",
    kind="silent",
    when="fp16 is enabled, with ZeRO stage 0 or no zero_optimization at all.",
    harm="The gradients are too small by the loss scale, so the model learns slowly or not at all.",
    symptom=r"AssertionError: the gradient was divided by the loss scale",
    variants={"scaling": ["dynamic", "static"]},
    workaround="Use ZeRO stage 1.",
    settings={"zero_optimization.stage": [0], "fp16.enabled": [True]},
    features=["zero0", "zero1", "mixed-precision"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine.backward",
)

POWER = 4  # small, so that no step overflows
SCALES = {"dynamic": {"loss_scale": 0, "initial_scale_power": POWER}, "static": {"loss_scale": 2**POWER}}
SIZE = 24


def check_step(rank: int, scale: dict[str, int], stage: int) -> None:
    model = Slope([SIZE])
    fp16 = precision_settings("fp16")["fp16"] | scale
    train(start_engine(model, fp16=fp16, zero_optimization=zero_settings(stage)), slope_on(rank))
    weights, expected = set(weights_of(model)), -mean_slope()
    found = f"the weights are {weights}, expected {expected}"
    assert weights != {expected / 2**POWER}, f"the gradient was divided by the loss scale: {found}"
    assert weights == {expected}, found


def control(rank: int) -> None:
    check_step(rank, {"loss_scale": 1}, stage=0)


def trigger(scaling: str, rank: int) -> None:
    check_step(rank, SCALES[scaling], stage=0)


def workaround(scaling: str, rank: int) -> None:
    check_step(rank, SCALES[scaling], stage=1)
