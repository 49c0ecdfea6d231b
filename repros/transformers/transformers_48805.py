"""`save_pretrained` writes some models' weights under the hub's names and not their own: from 4.52 those of
vision-language models such as LLaVA, and from 5.0 the fused tensors of a mixture of experts. `Trainer`
resumes with a lenient `load_state_dict`, which does not convert them back. It logs a warning about missing
keys, and trains on with whatever those weights were when the model was built.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import arguments, text_rows, tiny_model

CASE = Case(
    id="transformers-48805",
    package="transformers",
    title="Trainer resumes without loading the weights that were renamed on saving",
    link="https://github.com/huggingface/transformers/issues/48805",
    kind="silent",
    when="A model whose weights are renamed on saving, such as the mixture of experts Mixtral or the "
    "vision-language model LLaVA, goes on from resume_from_checkpoint.",
    harm="Those weights, which may be the whole language model, lose all their training.",
    symptom=r"the resume left .*(experts|language_model).* as they were built",
    requires=["accelerate"],
    variants={"family": ["Mixtral", "Llava"]},
    found_by="trainer",
    workaround="Build the model with from_pretrained(checkpoint), and then resume from the same checkpoint.",
    features=["trainer", "resume"],
    signs=["mixtral", "moe", "llava", "AutoModelForImageTextToText", "AutoModelForVision2Seq"],
    at_fault="transformers.trainer:Trainer._load_from_checkpoint",
)


def build(family: str, seed: int) -> Any:
    if family != "Llava":
        return tiny_model(f"{family}ForCausalLM", seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=4, patch_size=2, **sizes)
    parts = {"vision_config": vision, "text_config": transformers.LlamaConfig(vocab_size=32, **sizes)}
    config = transformers.LlavaConfig(**parts, image_token_index=31, image_seq_length=0)
    torch.manual_seed(seed)
    return transformers.LlavaForConditionalGeneration(config)


def check(folder: Path, device: torch.device, family: str, builds_from_checkpoint: bool = False) -> None:
    rows, checkpoint = text_rows(2 * torch.distributed.get_world_size()), str(folder / "checkpoint-1")
    saved, text_only = build(family, seed=0), {"ddp_find_unused_parameters": True}
    first_step = arguments(
        folder, device, None, max_steps=1, save_strategy="steps", save_steps=1, **text_only
    )
    transformers.Trainer(saved, first_step, train_dataset=rows).train()
    torch.distributed.barrier()

    resumed = type(saved).from_pretrained(checkpoint) if builds_from_checkpoint else build(family, seed=1)
    built = {key: weight.clone() for key, weight in resumed.state_dict().items()}
    standing_still = arguments(folder, device, None, max_steps=2, learning_rate=0.0, **text_only)
    transformers.Trainer(resumed, standing_still, train_dataset=rows).train(resume_from_checkpoint=checkpoint)

    got = resumed.state_dict()
    wrong = [key for key, weight in saved.state_dict().items() if not torch.equal(got[key], weight)]
    unloaded = [key for key in wrong if torch.equal(got[key].cpu(), built[key])]
    assert not unloaded, f"the resume left {unloaded} as they were built"
    assert not wrong, f"after the resume, {wrong} differ from the saved weights"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "Llama")


def trigger(shared_tmp_path: Path, rank_device: torch.device, family: str) -> None:
    check(shared_tmp_path, rank_device, family)


def workaround(shared_tmp_path: Path, rank_device: torch.device, family: str) -> None:
    check(shared_tmp_path, rank_device, family, builds_from_checkpoint=True)
