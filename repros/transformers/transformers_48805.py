"""A mixture of experts keeps its experts in fused tensors, and `save_pretrained` writes them under the hub's
names, one expert at a time. `Trainer` resumes with a lenient `load_state_dict`, which does not convert them
back. It logs a warning about missing keys, and trains on with whatever those weights were when the model was
built.
"""

from pathlib import Path

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import arguments, text_rows, tiny_model

CASE = Case(
    id="transformers-48805",
    package="transformers",
    title="Trainer resumes a mixture of experts without loading the experts",
    link="https://github.com/huggingface/transformers/issues/48805",
    kind="silent",
    when="A model whose weights are renamed on saving, such as Mixtral, resumes from a Trainer's checkpoint.",
    harm="The experts and their router lose all their training, with only a logged warning.",
    symptom=r"the resume left .*experts.* as they were built",
    requires=["accelerate"],
    found_by="trainer",
    workaround="Build the model with from_pretrained(checkpoint), and then resume from the same checkpoint.",
)


def check(folder: Path, device: torch.device, name: str, builds_from_checkpoint: bool = False) -> None:
    rows, checkpoint = text_rows(2 * torch.distributed.get_world_size()), str(folder / "checkpoint-1")
    saved = tiny_model(name)
    first_step = arguments(folder, device, max_steps=1, save_strategy="steps", save_steps=1)
    transformers.Trainer(saved, first_step, train_dataset=rows).train()
    torch.distributed.barrier()

    resumed = type(saved).from_pretrained(checkpoint) if builds_from_checkpoint else tiny_model(name, seed=1)
    built = {key: weight.clone() for key, weight in resumed.state_dict().items()}
    standing_still = arguments(folder, device, max_steps=2, learning_rate=0.0)
    transformers.Trainer(resumed, standing_still, train_dataset=rows).train(resume_from_checkpoint=checkpoint)

    got = resumed.state_dict()
    wrong = [key for key, weight in saved.state_dict().items() if not torch.equal(got[key], weight)]
    unloaded = [key for key in wrong if torch.equal(got[key].cpu(), built[key])]
    assert not unloaded, f"the resume left {unloaded} as they were built"
    assert not wrong, f"after the resume, {wrong} differ from the saved weights"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "LlamaForCausalLM")


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "MixtralForCausalLM")


def workaround(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "MixtralForCausalLM", builds_from_checkpoint=True)
