"""ZeRO-1, ZeRO-2 and the bf16 optimizer flatten the parameters and give each rank a slice. They then map
every parameter that overlaps the slice to its part of the fp32 copy. A parameter with no elements that lies
strictly inside the slice counts as overlapping, its part is empty, and an assertion stops
`deepspeed.initialize`. Usually one rank fails and the others wait for it.
"""

import torch
from deepspeed.utils import safe_get_full_fp32_param

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, filled, start_engine, zero_settings

CASE = Case(
    id="deepspeed-8298",
    package="deepspeed",
    title="ZeRO-1 and ZeRO-2 cannot start with an empty parameter inside a partition",
    link="https://github.com/deepspeedai/DeepSpeed/pull/8298",
    kind="crash",
    when="With ZeRO-1 or ZeRO-2, the model has a trainable parameter with no elements, such as an adapter "
    "of rank 0.",
    harm="deepspeed.initialize fails on that partition's rank, so training never starts.",
    symptom=r"AssertionError: fragment start (\d+) should be < fragment_end \1\b",
    variants={"stage": [1, 2]},
    settings={"zero_optimization.stage": [0, 1, 2]},  # without ZeRO, the bf16 optimizer maps them too
    features=["zero1", "zero2", "zero0", "unusual-model"],
    at_fault="deepspeed.utils.tensor_fragment:get_hp_fragment_mapping",
)


def check_initialises(sizes: list[int], stage: int) -> None:
    """Ends before a step, which some releases cannot take on CPU for another reason."""
    model = Slope(sizes)
    expected = torch.arange(1.0, 1 + sum(sizes)).tolist()
    torch.nn.utils.vector_to_parameters(torch.tensor(expected), model.parameters())
    start_engine(model, zero_optimization=zero_settings(stage))
    mapped = [value for weight in filled(model) for value in safe_get_full_fp32_param(weight).tolist()]
    assert mapped == expected, f"the fp32 copies are {mapped}, expected {expected}"


def control(world_size: int, stage: int) -> None:
    check_initialises([1, 8 * world_size - 1], stage)


def trigger(world_size: int, stage: int) -> None:
    # Partitions hold 8 elements, so at any world size the empty parameter is inside rank 0's.
    check_initialises([1, 0, 8 * world_size - 1], stage)
