"""ZeRO-1 and ZeRO-2 note which partitions each parameter falls in. A parameter with no elements that comes
after the last partition's end falls in none and gets no entry. If the loss uses it, it has a gradient all
the same, and looking up where to send that gradient raises a KeyError in the backward pass.
"""

from deepspeed.utils import safe_get_full_grad

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, filled, mean_slope, slope_on, start_engine, zero_settings

CASE = Case(
    id="deepspeed-8279",
    package="deepspeed",
    title="ZeRO-1 and ZeRO-2 fail in backward when the last parameter is empty",
    link="https://github.com/deepspeedai/DeepSpeed/issues/8279",
    kind="crash",
    when="With ZeRO-1 or ZeRO-2, a group's last parameter has no elements and is used in the loss.",
    harm="The first backward pass raises a KeyError.",
    symptom=r"KeyError: 2\nin average_tensor\b",
    variants={"stage": [1, 2]},
    settings={"zero_optimization.stage": [1, 2]},
    features=["zero1", "zero2", "unusual-model"],
    at_fault="deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.average_tensor",
)


def check_backward(rank: int, sizes: list[int], stage: int) -> None:
    """Ends before a step, which some releases cannot take on CPU for another reason."""
    model = Slope(sizes)
    engine = start_engine(model, zero_optimization=zero_settings(stage))
    engine.backward(engine(slope_on(rank)))
    gradients = [safe_get_full_grad(weight).tolist() for weight in filled(model)]
    expected = [[float(mean_slope())] * size for size in sizes if size]
    assert gradients == expected, f"gradients {gradients}, expected {expected}"


def control(rank: int, world_size: int, stage: int) -> None:
    check_backward(rank, [4 * world_size, 4 * world_size], stage)


def trigger(rank: int, world_size: int, stage: int) -> None:
    # These sizes need no padding, which would put the empty parameter inside the last partition.
    check_backward(rank, [4 * world_size, 4 * world_size, 0], stage)
