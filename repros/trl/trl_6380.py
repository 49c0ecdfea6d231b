"""`GRPOTrainer` averages the entropy over each rank's completion tokens, and logs the mean of those means. A
token of a rank with short completions then counts for more than the others. The KL term and the clip ratios
are logged in the same way.
"""

import math
from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import arguments, tiny_model

CASE = Case(
    id="trl-6380",
    package="trl",
    title="GRPO logs the mean of the ranks' mean entropies, not the mean over tokens",
    link="https://github.com/huggingface/trl/pull/6380",
    kind="silent",
    when="GRPOTrainer runs on several ranks whose completions differ in length.",
    harm="The logged entropy leans towards short completions; the training itself is not changed.",
    symptom=r"the logged entropy [\d.]+ is the mean of the ranks' means",
    requires=["requests"],  # trl imports it without declaring it
    component=[  # these came with the logged entropy
        "trl.trainer.utils:entropy_from_logits",
        "trl:GRPOTrainer._get_per_token_logps_and_entropies",
    ],
)

TOKENS = {word: index for index, word in enumerate(["pad", "end", "stop", *"abcdefghijklm"])}
# A completion ends at once after "stop", and otherwise runs to its limit.
BIASES = [[[TOKENS["stop"], TOKENS["end"]], 200.0], [[TOKENS["end"]], -100.0], [[TOKENS["stop"]], -100.0]]


def tokenizer() -> Any:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(TOKENS, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = {"pad_token": "pad", "eos_token": "end", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names)


def check(folder: Path, device: torch.device, first_prompt: str, lengths: set[int]) -> None:
    """Each rank completes one prompt twice."""
    world_size = torch.distributed.get_world_size()
    model, entropies = tiny_model("LlamaForCausalLM"), []
    model.get_input_embeddings().weight.data[TOKENS["stop"]] = 0  # its entropy is then the largest possible

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        for prompt, completion in zip(prompts, completion_ids, strict=True):
            text = torch.tensor([[TOKENS[word] for word in prompt.split()] + completion], device=model.device)
            with torch.no_grad():
                logits = model(text).logits[0, -len(completion) - 1 : -1]
            entropies.extend(torch.distributions.Categorical(logits=logits).entropy().tolist())
        return [0.0] * len(prompts)

    settings = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 6}
    plain = {"max_steps": 1, "logging_steps": 1, "bf16": False, "gradient_checkpointing": False}
    generation = {"sequence_bias": BIASES}
    one_step = arguments(folder, device, trl.GRPOConfig, generation_kwargs=generation, **settings, **plain)
    dataset = datasets.Dataset.from_dict({"prompt": [first_prompt] + ["a b"] * (world_size - 1)})
    trainer = trl.GRPOTrainer(model, reward, one_step, train_dataset=dataset, processing_class=tokenizer())
    trainer.train()

    by_rank: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(by_rank, entropies)
    assert {len(each) // 2 for each in by_rank} == lengths, f"the completions' entropies are {by_rank}"
    expected = sum(map(sum, by_rank)) / sum(map(len, by_rank))
    mean_of_means = sum(sum(each) / len(each) for each in by_rank) / world_size
    got = trainer.state.log_history[0]["entropy"]
    if len(lengths) > 1:
        assert not math.isclose(mean_of_means, expected, abs_tol=1e-3), "the two means are too close to tell"
        assert not math.isclose(got, mean_of_means, abs_tol=1e-4), (
            f"the logged entropy {got:.4f} is the mean of the ranks' means, expected {expected:.4f}"
        )
    assert math.isclose(got, expected, abs_tol=1e-4), f"the entropy is {got:.4f}, expected {expected:.4f}"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "a c", lengths={6})


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "stop stop", lengths={1, 6})
