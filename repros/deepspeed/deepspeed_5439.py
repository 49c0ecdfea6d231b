"""`zero_to_fp32` takes trained parameters from the optimizer's partitions, and frozen ones from a list of
their own in the checkpoint. `_save_checkpoint` writes that list only from ZeRO stage 2 on, whatever
`exclude_frozen_parameters` says. Under ZeRO-1 the export lacks them, and
`load_state_dict_from_zero_checkpoint` does not complain, since it loads with `strict=False`.
"""

from pathlib import Path
from typing import Any

import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, start_engine, zero_settings
from distrepro_repros.deepspeed._runs import save

CASE = Case(
    id="deepspeed-5439",
    package="deepspeed",
    title="zero_to_fp32 leaves out the frozen parameters of a ZeRO-1 checkpoint",
    link="https://github.com/deepspeedai/DeepSpeed/issues/5439",
    kind="silent",
    when="zero_to_fp32 reads a ZeRO-1 checkpoint of a model with frozen parameters.",
    harm="The export lacks the frozen weights, so a model that loads it leniently keeps its initial ones.",
    symptom=r"AssertionError: the frozen parameter was left out",
    workaround='Take the missing entries from "module" in the checkpoint\'s mp_rank_00_model_states.pt.',
    found_by="deepspeed",
    settings={"zero_optimization.stage": [1]},
    features=["zero1", "weight-export", "frozen-weights"],
    at_fault="deepspeed.runtime.engine:DeepSpeedEngine._save_checkpoint",
)

FROZEN, TRAINED = {"weight0": [1.0, 2.0]}, {"weight1": [3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0]}


def export(folder: Path, stage: int) -> Any:
    model = Slope([2, 8])
    model.load_state_dict({name: torch.tensor(values) for name, values in (FROZEN | TRAINED).items()})
    frozen, trained = model.parameters()
    frozen.requires_grad = False
    save(
        start_engine(model, torch.optim.SGD([trained], lr=1.0), zero_optimization=zero_settings(stage)),
        folder,
    )
    return get_fp32_state_dict_from_zero_checkpoint(str(folder))


def check_complete(exported: dict[str, torch.Tensor]) -> None:
    weights = {name: weight.tolist() for name, weight in exported.items()}
    found = f"exported {weights}, expected {FROZEN | TRAINED}"
    assert weights != TRAINED, f"the frozen parameter was left out: {found}"
    assert weights == FROZEN | TRAINED, found


def control(shared_tmp_path: Path) -> None:
    check_complete(export(shared_tmp_path, stage=2))


def trigger(shared_tmp_path: Path) -> None:
    check_complete(export(shared_tmp_path, stage=1))


def workaround(shared_tmp_path: Path) -> None:
    exported = export(shared_tmp_path, stage=1)
    model_states = torch.load(shared_tmp_path / "saved" / "mp_rank_00_model_states.pt", weights_only=False)
    check_complete({**model_states["module"], **exported})
