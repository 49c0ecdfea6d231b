"""For bf16 with ZeRO-1 and fp32 gradient accumulation, the engine uses `BF16_Optimizer` in place of the ZeRO
optimizer. Its state holds the partitions of the fp32 weights, but no `zero_stage`. `zero_to_fp32`, which
the engine copies into that same checkpoint, takes a file without this key for no ZeRO checkpoint at all.
"""

from pathlib import Path

import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, start_engine, zero_settings
from distrepro_repros.deepspeed._runs import save

CASE = Case(
    id="deepspeed-bf16-optimizer-zero-to-fp32",
    package="deepspeed",
    title="zero_to_fp32 rejects a ZeRO-1 checkpoint of bf16 with fp32 accumulation",
    kind="crash",
    when="zero_to_fp32 reads a checkpoint of bf16 with ZeRO-1 and grad_accum_dtype fp32.",
    harm="It raises a ValueError, so the trained fp32 weights cannot be exported.",
    symptom=r"ValueError: .*_optim_states\.pt is not a zero checkpoint",
    workaround=(
        "In a copy of the checkpoint, set zero_stage to 1 in the optimizer_state_dict of each "
        "*_optim_states.pt file, and convert the copy."
    ),
    # Without ZeRO the engine can choose this optimizer too, whether or not grad_accum_dtype is set.
    settings={"zero_optimization.stage": [0, 1], "bf16.enabled": [True]},
    features=["zero1", "zero0", "weight-export", "mixed-precision"],
    signs=["grad_accum_dtype"],
    at_fault="deepspeed.runtime.bf16_optimizer:BF16_Optimizer.state_dict",
)

WEIGHTS = {"weight0": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0], "weight1": [8.0, 9.0, 10.0, 11.0, 12.0, 13.0]}


def save_model(folder: Path, grad_accum_dtype: str) -> None:
    model = Slope([len(values) for values in WEIGHTS.values()])
    model.load_state_dict({name: torch.tensor(values) for name, values in WEIGHTS.items()})
    types = {"grad_accum_dtype": grad_accum_dtype}
    save(
        start_engine(model, bf16={"enabled": True}, data_types=types, zero_optimization=zero_settings(1)),
        folder,
    )


def check_export(folder: Path) -> None:
    exported = get_fp32_state_dict_from_zero_checkpoint(str(folder))
    weights = {name: weight.tolist() for name, weight in exported.items()}
    assert weights == WEIGHTS, f"exported {weights}, expected {WEIGHTS}"


def control(shared_tmp_path: Path) -> None:
    save_model(shared_tmp_path, "bf16")
    check_export(shared_tmp_path)


def trigger(shared_tmp_path: Path) -> None:
    save_model(shared_tmp_path, "fp32")
    check_export(shared_tmp_path)


def workaround(rank: int, shared_tmp_path: Path) -> None:
    save_model(shared_tmp_path, "fp32")
    if rank == 0:
        for path in shared_tmp_path.glob("saved/*_optim_states.pt"):
            state = torch.load(path, weights_only=False)
            state["optimizer_state_dict"]["zero_stage"] = 1
            torch.save(state, path)
    torch.distributed.barrier()
    check_export(shared_tmp_path)
