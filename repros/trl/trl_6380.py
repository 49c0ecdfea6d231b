"""`GRPOTrainer` averages the KL term over each rank's completion tokens, and logs the mean of those means. A
token of a rank with short completions then counts for more than the others. The clip ratios are logged in the
same way, and from 0.20 so is the entropy.
"""

import math
from pathlib import Path
from typing import Any

import datasets
import torch
import trl

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import arguments, tiny_model
from distrepro_repros.trl._words import TOKENS, tokenizer

CASE = Case(
    id="trl-6380",
    package="trl",
    title="GRPO logs the mean of the ranks' means for KL and entropy, not the mean over tokens",
    link="https://github.com/huggingface/trl/pull/6380",
    kind="silent",
    when="GRPOTrainer runs on several ranks whose completions differ in length.",
    harm="The logged KL and entropy lean towards short completions; the training itself is not changed.",
    symptom=r"the logged (kl|entropy) [\d.]+ is the mean of the ranks' means",
    requires=["requests"],  # trl imports it without declaring it
    component=["trl:GRPOTrainer"],
    features=["trainer", "metrics"],
    signs=["GRPOTrainer"],
    at_fault="trl.trainer.grpo_trainer:GRPOTrainer._compute_loss",
    no_patch="The numbers are made and logged in the middle of the loss function, which a patch would have "
    "to replace whole.",
)

LONGEST = 6


def steer(model: Any, spread: float) -> None:
    """After "stop" comes "end". After any other token comes "a" or "b", whose logits differ by `spread`."""
    for weight in model.model.layers.parameters():
        weight.data.zero_()
    embeddings, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    embeddings.zero_()[:, 0] = 1
    embeddings[TOKENS["stop"]] = embeddings[TOKENS["stop"]].roll(1)
    head.fill_(-100)
    head[TOKENS["a"], 0], head[TOKENS["b"], 0], head[TOKENS["end"], 1] = 0, spread, 0
    head /= math.sqrt(head.shape[1])  # the last norm has multiplied by that


def check(folder: Path, device: torch.device, first_prompt: str) -> None:
    world_size = torch.distributed.get_world_size()
    tokens: list[str] = []

    def reward(completions: list[str], **_: Any) -> list[float]:
        tokens.extend(word for text in completions for word in text.split() or ["end"])
        return [0.0] * len(completions)

    model = tiny_model("LlamaForCausalLM")
    model.save_pretrained(folder / "model")  # the reference is loaded from there
    torch.distributed.barrier()
    settings = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": LONGEST}
    plain = {"max_steps": 1, "logging_steps": 1, "bf16": False, "gradient_checkpointing": False}
    one_step = arguments(folder, device, trl.GRPOConfig, beta=0.1, temperature=1.0, **settings, **plain)
    dataset = datasets.Dataset.from_dict({"prompt": [first_prompt] + ["a b"] * (world_size - 1)})
    trainer = trl.GRPOTrainer(
        str(folder / "model"), reward, one_step, train_dataset=dataset, processing_class=tokenizer()
    )
    steer(trainer.model, spread=0)
    steer(trainer.ref_model, spread=1)
    trainer.train()

    by_rank: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(by_rank, tokens)
    short_ranks = sum("end" in each for each in by_rank)
    assert short_ranks == first_prompt.endswith("stop"), f"the completions are {by_rank}"
    gaps = dict(zip("ab", (2 * torch.tensor([0.0, 1.0]).softmax(0)).log().tolist(), strict=True))
    by_token = {
        "kl": {"end": 0.0, **{word: math.exp(gap) - gap - 1 for word, gap in gaps.items()}},
        "entropy": {"end": 0.0, "a": math.log(2), "b": math.log(2)},
    }
    logged = trainer.state.log_history[0]
    for name in ("kl", *{"entropy"} & logged.keys()):
        values = [[by_token[name][word] for word in each] for each in by_rank]
        got, expected = logged[name], sum(map(sum, values)) / sum(map(len, values))
        mean_of_means = sum(sum(each) / len(each) for each in values) / world_size
        assert not short_ranks or not math.isclose(got, mean_of_means, abs_tol=1e-4), (
            f"the logged {name} {got:.4f} is the mean of the ranks' means, expected {expected:.4f}"
        )
        assert math.isclose(got, expected, abs_tol=1e-4), f"the {name} is {got:.4f}, expected {expected:.4f}"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "a c")


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "a stop")
