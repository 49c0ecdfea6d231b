"""`Trainer` scales each batch's loss for gradient accumulation itself. The affected releases also give the
number of accumulation steps to their `Accelerator`, whose `backward` then divides the loss by it again. The
logged loss is right. Under DeepSpeed `backward` does not divide, so such runs are spared.
"""

from pathlib import Path

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import (
    arguments,
    plain_gradient,
    text_rows,
    tiny_model,
    trained_gradient,
)

CASE = Case(
    id="transformers-45349",
    package="transformers",
    title="Trainer divides an accumulated gradient by the accumulation steps twice",
    link="https://github.com/huggingface/transformers/pull/45349",
    kind="silent",
    when="Trainer has gradient accumulation, that is gradient_accumulation_steps above 1, and no DeepSpeed.",
    harm="The gradient and its logged norm are too small by that number, so clipping sets in too late.",
    symptom=r"the gradient is 1/2 of the right one",
    requires=["accelerate"],
    features=["trainer", "accumulation"],
    at_fault="transformers.trainer:Trainer.create_accelerator_and_postprocess",
)


def check(folder: Path, device: torch.device, steps: int) -> None:
    model, rows = tiny_model("LlamaForCausalLM"), text_rows(torch.distributed.get_world_size() * steps)
    expected = plain_gradient(model, rows, lambda model, batch: model(**batch).loss)
    one_step = arguments(folder, device, max_steps=1, gradient_accumulation_steps=steps)
    got = trained_gradient(transformers.Trainer(model, one_step, train_dataset=rows))
    error, error_if_halved = ((each - expected).norm() / expected.norm() for each in (got, 2 * got))
    assert not error_if_halved < 1e-3, "the gradient is 1/2 of the right one"
    assert error < 1e-3, f"the gradient is {got.norm() / expected.norm():.2f} times as large as the right one"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, steps=1)


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, steps=2)
