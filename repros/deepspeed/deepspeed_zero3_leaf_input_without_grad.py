"""ZeRO-3 reduces a leaf module's gradients in a full backward hook. If none of the module's inputs requires
a gradient, as after a frozen embedding, torch fires that hook before the module's backward pass has run.
The parameters are not gathered yet, so the hook gives them gradients with no elements, to which the real
ones cannot be added. Releases before 0.18.0 fail already in the forward pass, and say why.
"""

from typing import Any

import deepspeed
import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import mean_slope, slope_on, start_engine, weights_of, zero_settings

CASE = Case(
    id="deepspeed-zero3-leaf-input-without-grad",
    package="deepspeed",
    title="A ZeRO-3 leaf module fails if its inputs need no gradient",
    kind="crash",
    when="Under ZeRO-3, no input of a module from set_z3_leaf_modules requires a gradient, as with LoRA "
    "and a frozen embedding.",
    harm="The first step raises an error, which in later releases does not name the cause.",
    symptom=(
        r"RuntimeError: The size of tensor a \(0\) must match .* b \(12\).*\nin .*\bbackward\b"
        r"|RuntimeError: .* cannot be set as a leaf module"
    ),
    component=["deepspeed.utils:set_z3_leaf_modules"],
    workaround="Call requires_grad_() on the leaf module's input, such as the frozen embedding's output.",
    settings={"zero_optimization.stage": [3]},
    features=["zero3", "frozen-weights"],
    signs=["set_z3_leaf_modules", "leaf_module"],
)

SIZE = 12


class Block(torch.nn.Sequential):
    """The gradient of each weight is its input."""

    def __init__(self) -> None:
        layer = torch.nn.Linear(SIZE, 1, bias=False)
        torch.nn.init.zeros_(layer.weight)
        super().__init__(layer)


def start() -> Any:
    model = torch.nn.Sequential(Block())
    deepspeed.utils.set_z3_leaf_modules(model, [Block])
    return start_engine(model, zero_optimization=zero_settings(3, stage3_param_persistence_threshold=0))


def batch(rank: int, device: torch.device) -> torch.Tensor:
    return torch.full((SIZE,), float(slope_on(rank)), device=device)


def check_step(inputs: torch.Tensor) -> None:
    engine = start()
    engine.backward(engine(inputs).sum())
    engine.step()
    weights, expected = weights_of(engine.module), -1.0 * mean_slope()
    assert weights == [expected] * SIZE, f"weights {weights}, expected all {expected}"


def control(rank: int, rank_device: torch.device) -> None:
    check_step(batch(rank, rank_device).requires_grad_())


def trigger(rank: int, rank_device: torch.device) -> None:
    check_step(batch(rank, rank_device))


def workaround(rank: int, rank_device: torch.device) -> None:
    check_step(batch(rank, rank_device).requires_grad_())
