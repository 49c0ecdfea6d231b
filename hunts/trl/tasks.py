"""What each of trl's trainers is given: its data, its settings, and for those that generate, rewards."""

import random
from typing import Any

import datasets
import tokenizers
import torch
import transformers

from distrepro.hunting.example import Example

ONLINE = ("GRPO", "RLOO")
WORDS = ["pad", "end", *"abcdefghijklmn"]
LONGEST = 5  # completion


def tokenizer() -> Any:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = {"pad_token": "pad", "eos_token": "end", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names)


def new_model() -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **tokens, num_attention_heads=2, initializer_range=0.5)
    return transformers.LlamaForCausalLM(config)


def dataset(example: Example, rows: int, seed: int) -> Any:
    generator, trainer = random.Random(seed), example["trainer"]

    def column() -> list[str]:
        lengths = [generator.randint(1, 4) if example["unequal_lengths"] else 3 for _ in range(rows)]
        return [" ".join([*generator.choices(WORDS[2:], k=length), ""]) for length in lengths]

    if trainer == "SFT":
        names = ["prompt", "completion"] if example["has_prompts"] else ["text"]
    else:
        names = ["prompt"] if trainer in ONLINE else ["prompt", "chosen", "rejected"]
    return datasets.Dataset.from_dict({name: column() for name in names})


def settings(example: Example) -> dict[str, Any]:
    """Those of the trainer's own configuration. None leaves one out."""
    trainer = example["trainer"]

    def named(*names: str) -> dict[str, Any]:
        return {name: example[name] for name in names}

    if trainer == "SFT":
        packing = {"packing": True, "packing_strategy": example["packing"]} if example["packing"] else {}
        length = 8 if packing else example["max_length"]
        return {"loss_type": example["sft_loss"], "max_length": length, **packing, **named("padding_free")}
    syncs = {"sync_ref_model": True, "ref_model_sync_steps": 1}
    reference = syncs if not example["lora"] and example["sync_ref_model"] else {}
    if trainer == "DPO":
        losses = example["dpo_loss"]
        precomputes = None if reference else example["precompute_ref_log_probs"]
        own = named("label_smoothing", "ld_alpha", "f_divergence_type", "use_weighting")
        return {"loss_type": losses and losses.split("+"), "precompute_ref_log_probs": precomputes, **own} | (
            reference
        )
    online = named("beta", "num_iterations", "num_generations", "mask_truncated_completions", "temperature")
    online |= {"max_completion_length": LONGEST, **(reference if example["beta"] else {})}
    if example["second_reward"]:
        online["reward_weights"] = [1.0, 0.5]
    if trainer == "RLOO":
        return online | named("normalize_advantages")
    own = named("scale_rewards", "importance_sampling_level", "entropy_coef")
    if example["accumulation"] == 1:  # the quantile is a micro-batch's, and each rank shuffles its own rows
        own |= named("top_entropy_quantile")
    return online | own | {"loss_type": example["grpo_loss"], **named("multi_objective_aggregation")}


def scripted_generation(example: Example, rank: int) -> Any:
    """Stands in for sampling. A completion depends on its prompt and its place in the global batch alone."""

    def generate(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        completions = []
        for place, prompt in enumerate(input_ids.tolist(), rank * len(input_ids)):
            generator = random.Random(f"{[token for token in prompt if token]} {place}")
            length = generator.randint(1, LONGEST) if example["unequal_lengths"] else LONGEST - 1
            tokens = [*generator.choices(range(2, len(WORDS)), k=length), 1, *[0] * LONGEST]
            completions.append(tokens[:LONGEST])
        return torch.cat([input_ids, torch.tensor(completions)], dim=1)

    return generate


def rewards(example: Example) -> list[Any]:
    def letters(
        completions: list[str], log_metric: Any = None, log_extra: Any = None, **_: Any
    ) -> list[float]:
        scores = [sum(map(ord, text)) % 7 / 7 for text in completions]
        if log_metric and (logs := example["reward_logs"]):
            # A name always has the same value, so any way to average it gives that value.
            for score in scores if logs == "by outcome" else [0.0]:
                log_metric(f"outcome_{score * 7:.0f}", 1 + score)
        return scores

    def second(completions: list[str], **_: Any) -> list[float | None]:
        """None says that a reward does not apply."""
        applies = [example["second_reward"] == "always" or text[:1] < "g" for text in completions]
        return [len(text) / 9 if each else None for text, each in zip(completions, applies, strict=True)]

    return [letters, second] if example["second_reward"] else [letters]
