"""`Trainer` has the model divide its summed token loss by the token count of the whole step. It therefore
adds up the accumulated batches' losses, and multiplies by the number of ranks to undo DDP's averaging. A
mixture of experts adds its balancing loss to that token loss, but as a mean over one batch. So the balancing
loss counts once for every batch of the step, on every rank.
"""

from pathlib import Path

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import (
    arguments,
    assert_not_scaled,
    loss_scaling,
    plain_gradient,
    text_rows,
    tiny_model,
    trained_gradient,
)

CASE = Case(
    id="transformers-48690",
    package="transformers",
    title="Trainer multiplies the experts' balancing loss by the ranks and the accumulation steps",
    link="https://github.com/huggingface/transformers/issues/48690",
    kind="silent",
    when="A mixture of experts with output_router_logits trains on several ranks, or with gradient "
    "accumulation.",
    harm="The balancing loss outweighs router_aux_loss_coef, the more so the larger the job.",
    symptom=r"the balancing loss's gradient is \d+ times the right one",
    requires=["accelerate"],
    variants={"over": ["ranks", "accumulation"]},
    workaround="Divide router_aux_loss_coef by gradient_accumulation_steps, and also by the number of ranks "
    "if average_tokens_across_devices is on.",
    features=["trainer", "moe"],
    signs=["output_router_logits", "router_aux_loss_coef"],
    at_fault="transformers.trainer:Trainer.compute_loss",
    no_patch="Each model adds its balancing loss itself, so a patch could not tell one that has been "
    "mended, and would divide its loss twice.",
)

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}


def check(folder: Path, device: torch.device, over: str, divides_coefficient: bool = False) -> None:
    settings, factor = loss_scaling(over)
    rows = text_rows(torch.distributed.get_world_size() * settings["gradient_accumulation_steps"])

    def gradient_with(coefficient: float) -> torch.Tensor:
        model = tiny_model("MixtralForCausalLM", 0, router_aux_loss_coef=coefficient, **EXPERTS)
        one_step = arguments(folder, device, max_steps=1, **settings)
        return trained_gradient(transformers.Trainer(model, one_step, train_dataset=rows))

    reference = tiny_model("MixtralForCausalLM", 0, **EXPERTS)
    expected = plain_gradient(reference, rows, lambda model, batch: model(**batch).aux_loss)
    got = gradient_with(1 / factor if divides_coefficient else 1.0) - gradient_with(0.0)
    assert_not_scaled("the balancing loss's gradient", got, expected, factor)


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, over="nothing")


def trigger(shared_tmp_path: Path, rank_device: torch.device, over: str) -> None:
    check(shared_tmp_path, rank_device, over)


def workaround(shared_tmp_path: Path, rank_device: torch.device, over: str) -> None:
    check(shared_tmp_path, rank_device, over, divides_coefficient=True)
