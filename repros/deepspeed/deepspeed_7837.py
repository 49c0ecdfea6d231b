"""bf16 without ZeRO goes through the optimizer wrapper that was written for fp16, and two things go wrong.
The engine never clears the gradients, so each step applies the sum of all gradients so far. In the later
affected releases the wrapper also divides them by a loss scale of 65536 that the loss was never multiplied
by. Adam hides most of the second fault, and the first shows as a gradient norm that keeps growing.
"""

import itertools

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, mean_slope, slope_on, start_engine, weights_of

CASE = Case(
    id="deepspeed-7837",
    package="deepspeed",
    title="bf16 without ZeRO never clears its gradients",
    link="https://github.com/deepspeedai/DeepSpeed/issues/7837",
    kind="silent",
    when="bf16 is enabled, with ZeRO stage 0 or no zero_optimization at all.",
    harm="Every step applies all earlier gradients again, on some releases at 1/65536 of their size.",
    symptom=r"AssertionError: gradients pile up from step to step",
    settings={"zero_optimization.stage": [0], "bf16.enabled": [True]},
    features=["zero0", "zero1", "mixed-precision"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine._take_model_step",
)

STEPS = (1, 2, 3)


def check_steps(rank: int, bf16: bool) -> None:
    model = Slope([1])
    engine = start_engine(model, bf16={"enabled": bf16})
    path = []
    for _ in STEPS:
        engine.backward(engine(slope_on(rank)))
        engine.step()
        path += weights_of(model)
    expected = [-1.0 * step * mean_slope() for step in STEPS]
    piled_up = [[weight / scale for weight in itertools.accumulate(expected)] for scale in (1, 2**16)]
    found = f"the weight went {path}, expected {expected}"
    assert path not in piled_up, f"gradients pile up from step to step: {found}"
    assert path == expected, found


def control(rank: int) -> None:
    check_steps(rank, bf16=False)


def trigger(rank: int) -> None:
    check_steps(rank, bf16=True)
