"""For a model that can divide its loss by the token count of the whole step, `Trainer` adds up the
accumulated batches' losses, and multiplies by the number of ranks to undo DDP's averaging. With label
smoothing the loss comes from `LabelSmoother` instead, which is not given that count and returns one batch's
mean. `Trainer` scales it all the same.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import (
    Row,
    arguments,
    assert_not_scaled,
    loss_scaling,
    plain_gradient,
    text_rows,
    tiny_model,
    trained_gradient,
)

CASE = Case(
    id="transformers-46731",
    package="transformers",
    title="Label smoothing multiplies the loss by the ranks and the accumulation steps",
    link="https://github.com/huggingface/transformers/issues/46731",
    kind="silent",
    when="A language model trains with label_smoothing_factor, on several ranks or with gradient "
    "accumulation.",
    harm="The logged loss and the gradient are several times too large.",
    symptom=r"the smoothed loss's gradient is \d+ times the right one",
    requires=["accelerate"],
    variants={"over": ["ranks", "accumulation"]},
    features=["trainer"],
    signs=["label_smoothing_factor"],
    at_fault="transformers.trainer:Trainer.compute_loss",
)

SMOOTHING = 0.1


def smoothed_loss(model: Any, batch: Row, smoothing: float) -> torch.Tensor:
    logits, targets = model(batch["input_ids"]).logits[0, :-1], batch["labels"][0, 1:]
    return torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)


def check(folder: Path, device: torch.device, over: str, smoothing: float = SMOOTHING) -> None:
    settings, factor = loss_scaling(over)
    rows = text_rows(torch.distributed.get_world_size() * settings["gradient_accumulation_steps"])
    model = tiny_model("LlamaForCausalLM")
    expected = plain_gradient(model, rows, lambda model, batch: smoothed_loss(model, batch, smoothing))
    one_step = arguments(folder, device, max_steps=1, label_smoothing_factor=smoothing, **settings)
    got = trained_gradient(transformers.Trainer(model, one_step, train_dataset=rows))
    assert_not_scaled("the smoothed loss's gradient", got, expected, factor)


def control(shared_tmp_path: Path, rank_device: torch.device, over: str) -> None:
    if over == "accumulation":  # some releases scale it wrongly without smoothing, which could hide the bug
        check(shared_tmp_path, rank_device, over, smoothing=0.0)
    else:
        check(shared_tmp_path, rank_device, over="nothing")


def trigger(shared_tmp_path: Path, rank_device: torch.device, over: str) -> None:
    check(shared_tmp_path, rank_device, over)
