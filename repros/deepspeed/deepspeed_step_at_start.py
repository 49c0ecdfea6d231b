"""Without ZeRO, fp16 goes through an optimizer wrapper, and from 0.17.6 so does bf16. To make the optimizer
allocate its state, the wrapper's `initialize_optimizer_states` takes a real step with zero gradients. Adam
counts that step, so its bias correction is one step ahead, and the first update has 74% of its size. Weight
decay is applied once more too. The wrapper for FusedAdam has the same code.
"""

import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, mean_slope, slope_on, start_engine, weights_of, zero_settings
from distrepro_repros.deepspeed._runs import precision_settings, train

CASE = Case(
    id="deepspeed-step-at-start",
    package="deepspeed",
    title="fp16 or bf16 without ZeRO takes an optimizer step before training starts",
    kind="silent",
    when="fp16 or bf16 trains with ZeRO stage 0, and with Adam, AdamW or weight decay.",
    harm="Adam's early updates have the wrong size, and the weights decay once too often.",
    symptom=r"AssertionError: the optimizer first took a step with zero gradients",
    variants={"precision": ["bf16", "fp16"]},
    workaround="Use ZeRO stage 1, which takes no such step.",
    found_by="deepspeed",
    settings={"zero_optimization.stage": [0]},
    features=["zero0", "zero1", "mixed-precision"],
    at_fault="deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer.initialize_optimizer_states",
)

SIZE = 24


def model_and_optimizer() -> tuple[Slope, torch.optim.AdamW]:
    model = Slope([SIZE])
    torch.nn.init.ones_(next(model.parameters()))
    return model, torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0.5)


def plain_torch(slopes: list[int]) -> torch.Tensor:
    model, optimizer = model_and_optimizer()
    for slope in slopes:
        optimizer.zero_grad()
        model(slope).backward()
        optimizer.step()
    return next(model.parameters()).detach()


def check_first_step(rank: int, precision: str, stage: int) -> None:
    model, optimizer = model_and_optimizer()
    settings = precision_settings(precision)
    engine = start_engine(model, optimizer, zero_optimization=zero_settings(stage), **settings)
    train(engine, slope_on(rank))
    weights, expected = torch.tensor(weights_of(model)), plain_torch([mean_slope()])
    found = f"weights {weights.unique().tolist()}, expected {expected.unique().tolist()}"
    is_a_step_ahead = weights.allclose(plain_torch([0, mean_slope()]), rtol=0.01)  # bf16 rounds by 0.4%
    assert not is_a_step_ahead, f"the optimizer first took a step with zero gradients: {found}"
    assert weights.allclose(expected, rtol=0.01), found


def control(rank: int) -> None:
    check_first_step(rank, "fp32", stage=0)


def trigger(rank: int, precision: str) -> None:
    check_first_step(rank, precision, stage=0)


def workaround(rank: int, precision: str) -> None:
    check_first_step(rank, precision, stage=1)
