"""Without ZeRO, the optimizer of fp16 updates an fp32 copy of the weights, which is saved with its state.
`load_checkpoint(load_optimizer_states=False)` loads the model's weights, and neither loads that copy nor
refreshes it. The model evaluates as the saved one did, until the next step overwrites it from the copy,
which still holds the weights from before the load. From 0.18.0 bf16 goes through the same code.
"""

from pathlib import Path
from typing import Any

import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, start_engine, weights_of
from distrepro_repros.deepspeed._runs import load, precision_settings, save, train

CASE = Case(
    id="deepspeed-warm-start-undone",
    package="deepspeed",
    title="fp16 or bf16 without ZeRO loses loaded weights at the first step",
    kind="silent",
    when="A run with fp16 or bf16 and ZeRO stage 0 loads a checkpoint with load_optimizer_states=False.",
    harm="The first step puts back the weights from before the load, so fine-tuning starts from scratch.",
    symptom=r"AssertionError: the step brought back the weights from before the load",
    variants={"precision": ["bf16", "fp16"]},
    workaround="Also pass load_module_only=True, which leaves out the scheduler and the step count too.",
    found_by="deepspeed",
    settings={"zero_optimization.stage": [0]},
    features=["zero0", "zero1", "mixed-precision", "resume"],
    signs=["load_optimizer_states"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine._load_checkpoint",
)

SIZE = 24
SAVED, FRESH = 8.0, 1.0


def start(value: float, precision: str) -> Any:
    model = Slope([SIZE])
    torch.nn.init.constant_(next(model.parameters()), value)
    # At a learning rate of zero, a step should change nothing.
    return start_engine(model, torch.optim.SGD(model.parameters(), lr=0.0), **precision_settings(precision))


def check_warm_start(folder: Path, precision: str, **options: bool) -> None:
    save(start(SAVED, precision), folder)
    engine = start(FRESH, precision)
    load(engine, folder, load_optimizer_states=False, **options)
    loaded = weights_of(engine.module)
    assert loaded == [SAVED] * SIZE, f"loaded {loaded}, expected all {SAVED}"
    train(engine, 1)
    weights = weights_of(engine.module)
    found = f"weights {weights}, expected all {SAVED}"
    assert weights != [FRESH] * SIZE, f"the step brought back the weights from before the load: {found}"
    assert weights == [SAVED] * SIZE, found


def control(shared_tmp_path: Path) -> None:
    check_warm_start(shared_tmp_path, "fp32")


def trigger(shared_tmp_path: Path, precision: str) -> None:
    check_warm_start(shared_tmp_path, precision)


def workaround(shared_tmp_path: Path, precision: str) -> None:
    check_warm_start(shared_tmp_path, precision, load_module_only=True)
