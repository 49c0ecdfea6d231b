"""`round_robin_gradients` changes the order of the parameters in ZeRO's flat buffer. `_link_all_hp_params`
still works out each parameter's place in the fp32 partition from the model's order, unless the buffer has
padding between parameters. The `safe_get_*` and `safe_set_*` functions go by those places, and so reach
another parameter's values. Training itself does not use them.
"""

import torch
from deepspeed.utils import safe_get_full_fp32_param

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, start_engine, zero_settings

CASE = Case(
    id="deepspeed-round-robin-wrong-parameter",
    package="deepspeed",
    title="With round_robin_gradients, safe_get_full_fp32_param returns another parameter",
    kind="silent",
    when="ZeRO-1 or ZeRO-2 has round_robin_gradients on, and a script calls the safe_get_* functions.",
    harm="The script gets the values of other parameters than those that it asked for.",
    symptom=r"AssertionError: the parameters were read in round-robin order",
    variants={"stage": [1, 2]},
    workaround="Set round_robin_gradients to false.",
    settings={"zero_optimization.stage": [1, 2], "zero_optimization.round_robin_gradients": [True]},
    features=["zero1", "zero2"],
    signs=[
        "safe_get_full_fp32_param",
        "safe_get_full_grad",
        "safe_get_full_optimizer_state",
        "safe_set_full_fp32_param",
        "ds_to_universal",
    ],
    at_fault="deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer._link_all_hp_params",
)

SIZE = 8


def check_reading(world_size: int, stage: int, round_robin: bool) -> None:
    numbers = range(2 * world_size)
    model = Slope([SIZE for _ in numbers])
    for number, weight in enumerate(model.parameters()):
        torch.nn.init.constant_(weight, number)
    start_engine(model, zero_optimization=zero_settings(stage, round_robin_gradients=round_robin))
    read = [safe_get_full_fp32_param(weight).unique().tolist() for weight in model.parameters()]
    expected = [[float(number)] for number in numbers]
    dealt = [values for first in range(world_size) for values in expected[first::world_size]]
    found = f"they hold {read}, expected {expected}"
    assert read != dealt, f"the parameters were read in round-robin order: {found}"
    assert read == expected, found


def control(world_size: int, stage: int) -> None:
    check_reading(world_size, stage, round_robin=False)


def trigger(world_size: int, stage: int) -> None:
    check_reading(world_size, stage, round_robin=True)


def workaround(world_size: int, stage: int) -> None:
    check_reading(world_size, stage, round_robin=False)
