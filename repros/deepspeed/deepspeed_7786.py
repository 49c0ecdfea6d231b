"""With bf16 on, the engine assumes that the optimizer's state is in the ZeRO files of a checkpoint, and
leaves it out of the model's file. Without ZeRO no such files are written. The checkpoint loads without an
error, and the optimizer starts again from nothing. The earliest affected release goes looking for the ZeRO
files, and raises an AttributeError.
"""

import os
from pathlib import Path
from typing import Any

import torch

from distrepro.cases import Case
from distrepro.invariants import assert_resume_matches
from distrepro_repros._deepspeed import Slope, slope_on, start_engine, weights_of

CASE = Case(
    id="deepspeed-7786",
    package="deepspeed",
    title="bf16 without ZeRO loses the optimizer's state in a checkpoint",
    link="https://github.com/deepspeedai/DeepSpeed/pull/7786",
    kind="silent",
    when="A run with bf16 and ZeRO stage 0 is resumed from a checkpoint.",
    harm="Adam's moments and step count start again, so the resumed run is not the run that was saved.",
    symptom=(
        r"the resumed run differs .*\['steps since start-up'\] is 0, expected 3\b"
        r"|'FP16_UnfusedOptimizer' object has no attribute 'dp_process_group'\nin _get_all_zero_checkpoint"
    ),
    settings={"zero_optimization.stage": [0], "bf16.enabled": [True]},
    features=["zero0", "zero1", "mixed-precision", "resume"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine._save_checkpoint",
)


class Job:
    def __init__(self, bf16: bool) -> None:
        model = Slope([24])
        self.adam = torch.optim.Adam(model.parameters(), lr=0.5)
        self.engine = start_engine(model, self.adam, bf16={"enabled": bf16})
        # Some releases take a step of their own, to make the optimizer allocate its state.
        self.steps_at_start = self.steps()

    def steps(self) -> int:
        return max((int(state["step"]) for state in self.adam.state.values()), default=0)

    def optimizer_state(self) -> dict[str, Any]:
        return {
            "steps since start-up": self.steps() - self.steps_at_start,
            "moments": [[state["exp_avg"], state["exp_avg_sq"]] for state in self.adam.state.values()],
            "weights": weights_of(self.engine.module),
        }


def check_resume(rank: int, bf16: bool) -> None:
    def uninterrupted(folder: Path) -> dict[str, Any]:
        job = Job(bf16)
        for _ in range(3):
            job.engine.backward(job.engine(slope_on(rank)))
            job.engine.step()
        assert job.steps() == job.steps_at_start + 3, f"Adam's step count is {job.steps()} after three steps"
        job.engine.save_checkpoint(str(folder))
        return job.optimizer_state()

    def resumed(folder: Path) -> dict[str, Any]:
        # Early releases count on torch.load's old default, and the case wrote these files itself.
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        job = Job(bf16)
        loaded, _ = job.engine.load_checkpoint(str(folder))
        assert loaded, "no checkpoint was found"
        return job.optimizer_state()

    assert_resume_matches(uninterrupted, resumed)


def control(rank: int) -> None:
    check_resume(rank, bf16=False)


def trigger(rank: int) -> None:
    check_resume(rank, bf16=True)
