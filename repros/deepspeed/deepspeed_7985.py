"""With bf16 weights, fp32 gradient accumulation and ZeRO-1, the engine all-reduces the fp32 gradients before
the last micro-batch has been added to them. Each rank then updates its partition with its own last
micro-batch in place of the mean over ranks. The replicas still agree afterwards, so nothing looks wrong.
"""

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, mean_slope, slope_on, start_engine, weights_of, zero_settings

CASE = Case(
    id="deepspeed-7985",
    package="deepspeed",
    title="The bf16 optimizer leaves the last micro-batch out of the all-reduce",
    link="https://github.com/deepspeedai/DeepSpeed/pull/7985",
    kind="silent",
    when="bf16 trains with ZeRO-1, grad_accum_dtype fp32 and immediate_grad_update off, with or without "
    "gradient accumulation.",
    harm="Each partition is updated with only its own rank's last micro-batch, so the gradients are wrong.",
    symptom=r"AssertionError: each partition got only its own rank's last micro-batch",
    settings={
        "zero_optimization.stage": [0, 1],
        "bf16.enabled": [True],
        "bf16.immediate_grad_update": [False],
        "data_types.grad_accum_dtype": ["fp32"],
    },
    features=["zero1", "zero0", "mixed-precision"],
    signs=["grad_accum_dtype"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine._backward_epilogue",
)

PARTITION = 4


def train_one_step(world_size: int, slopes: list[int]) -> list[float]:
    model = Slope([PARTITION * world_size])
    engine = start_engine(
        model,
        gradient_accumulation_steps=len(slopes),
        bf16={"enabled": True, "immediate_grad_update": False},
        data_types={"grad_accum_dtype": "fp32"},
        zero_optimization=zero_settings(1),
    )
    for slope in slopes:
        engine.backward(engine(slope))
        engine.step()
    return weights_of(model)


def control(rank: int, world_size: int) -> None:
    """A last micro-batch that is the same on every rank needs no all-reduce."""
    weights = train_one_step(world_size, [2 * slope_on(rank), 4 * mean_slope()])
    expected = [-3.0 * mean_slope()] * PARTITION * world_size
    assert weights == expected, f"weights {weights}, expected {expected}"


def trigger(rank: int, world_size: int) -> None:
    weights = train_one_step(world_size, [2 * slope_on(rank), 4 * slope_on(rank)])
    expected = [-3.0 * mean_slope()] * PARTITION * world_size
    unreduced = [-mean_slope() - 2.0 * slope_on(index // PARTITION) for index in range(len(expected))]
    found = f"weights {weights}, expected {expected}"
    assert weights != unreduced, f"each partition got only its own rank's last micro-batch: {found}"
    assert weights == expected, found
