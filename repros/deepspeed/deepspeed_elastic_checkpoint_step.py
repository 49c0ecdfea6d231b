"""With `elastic_checkpoint`, ZeRO-1 and ZeRO-2 save a step count only if the optimizer's parameter groups
have a `step`. torch's optimizers keep theirs with each parameter's state, so none is saved. Loading asserts
that it is there. DeepSpeed calls the option legacy, and has withdrawn it for ZeRO-3 only.
"""

from pathlib import Path
from typing import Any

import torch

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, slope_on, start_engine, weights_of, zero_settings
from distrepro_repros.deepspeed._runs import load, save, train

CASE = Case(
    id="deepspeed-elastic-checkpoint-step",
    package="deepspeed",
    title="An elastic checkpoint of a torch optimizer cannot be loaded",
    kind="crash",
    when="ZeRO-1 or ZeRO-2 has elastic_checkpoint on, and an optimizer from torch.optim.",
    harm="load_checkpoint fails on an assertion, so the run cannot be resumed with its optimizer's state.",
    symptom=r"AssertionError.*\nin _restore_step_from_elastic_checkpoint\b",
    workaround="Set elastic_checkpoint to false before saving.",
    settings={"zero_optimization.stage": [1, 2], "zero_optimization.elastic_checkpoint": [True]},
    features=["zero1", "zero2", "resume"],
    signs=["elastic_checkpoint"],
    at_fault="deepspeed.runtime.zero.stage_1_and_2:"
    "DeepSpeedZeroOptimizer._restore_step_from_elastic_checkpoint",
)


def start(world_size: int, elastic: bool) -> Any:
    model = Slope([4 * world_size])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    return start_engine(model, optimizer, zero_optimization=zero_settings(2, elastic_checkpoint=elastic))


def check_resume(rank: int, world_size: int, folder: Path, elastic: bool) -> None:
    unbroken, resumed = start(world_size, elastic), start(world_size, elastic)
    train(unbroken, slope_on(rank))
    save(unbroken, folder)
    load(resumed, folder)
    for engine in (unbroken, resumed):
        train(engine, slope_on(rank))
    weights, expected = weights_of(resumed.module), weights_of(unbroken.module)
    assert weights == expected, f"weights {weights}, expected the unbroken run's {expected}"


def control(rank: int, world_size: int, shared_tmp_path: Path) -> None:
    check_resume(rank, world_size, shared_tmp_path, elastic=False)


def trigger(rank: int, world_size: int, shared_tmp_path: Path) -> None:
    check_resume(rank, world_size, shared_tmp_path, elastic=True)


def workaround(rank: int, world_size: int, shared_tmp_path: Path) -> None:
    check_resume(rank, world_size, shared_tmp_path, elastic=False)
