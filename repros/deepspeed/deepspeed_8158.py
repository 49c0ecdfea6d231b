"""ZeRO-3 pads a parameter so that it splits evenly over the ranks, and leaves the padding uninitialised.
When it fetches several parameters with one all-reduce, it lays them out without room for the padding, which
is then added to the start of the next parameter. The case fills uninitialised memory with NaN, so that this
shows every time.
"""

import math

import deepspeed
import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from distrepro.cases import Case, NotOffered
from distrepro.invariants import nan_filled_memory
from distrepro_repros._deepspeed import Slope, zero_settings

CASE = Case(
    id="deepspeed-8158",
    package="deepspeed",
    title="ZeRO-3's all-reduce fetch adds one parameter's padding to the next",
    link="https://github.com/deepspeedai/DeepSpeed/pull/8158",
    kind="silent",
    when="stage3_use_all_reduce_for_fetch_params is on, and a parameter splits unevenly over the ranks.",
    harm="The model computes with weights to which uninitialised memory has been added.",
    symptom=r"AssertionError: the weight's padding was added to the bias",
    settings={"zero_optimization.use_all_reduce_for_fetch_params": [True]},
    features=["zero3"],
    signs=["stage3_use_all_reduce_for_fetch_params", "use_all_reduce_for_fetch_params"],
    at_fault="deepspeed.runtime.zero.partition_parameters:all_gather_coalesced",
)


def check_fetch(world_size: int, padding: int) -> None:
    model = Slope([4 * world_size - padding, world_size])
    weight, bias = model.parameters()
    weight.data.fill_(1.0)
    bias.data.fill_(5.0)
    settings = zero_settings(3, stage3_use_all_reduce_for_fetch_params=True)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": settings}
    with nan_filled_memory():
        deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=torch.float32)
        weight.all_gather_coalesced([weight, bias]).wait()
    assert weight.tolist() == [1.0] * (4 * world_size - padding), (
        f"weight {weight.tolist()}, expected all 1.0"
    )
    fetched = bias.tolist()
    found = f"bias {fetched}, expected all 5.0"
    spoilt = [index for index, value in enumerate(fetched) if math.isnan(value)]
    assert not padding or spoilt != list(range(padding)), (
        f"the weight's padding was added to the bias: {found}"
    )
    assert fetched == [5.0] * world_size, found


def control(world_size: int) -> None:
    if not hasattr(DeepSpeedZeroConfig(), "use_all_reduce_for_fetch_params"):
        raise NotOffered("this release cannot fetch parameters by all-reduce")
    check_fetch(world_size, padding=0)


def trigger(world_size: int) -> None:
    check_fetch(world_size, padding=1)
