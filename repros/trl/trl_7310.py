"""A reward function can log numbers under names of its own. Each rank then sorts the names that it has, and
gathers one number for each. If the ranks have different names, unrelated numbers are averaged. If they have
different numbers of names, they wait for each other for ever.
"""

from pathlib import Path
from typing import Any

import datasets
import torch
import trl

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import arguments, tiny_model
from distrepro_repros.trl._words import tokenizer

CASE = Case(
    id="trl-7310",
    package="trl",
    title="GRPO mixes up the metrics that reward functions log under different names on different ranks",
    link="https://github.com/huggingface/trl/issues/7310",
    kind="silent",
    when="A reward function of GRPO or RLOO calls log_metric or log_extra only for some completions.",
    harm="The logged numbers are averages of unrelated metrics, or the run hangs.",
    symptom=r"'solved' was averaged with another metric",
    requires=["requests"],  # trl imports it without declaring it
    component=["trl:GRPOTrainer._log_completion_extra"],
    features=["trainer", "metrics"],
    signs=["log_metric", "log_extra"],
    at_fault="trl.trainer.grpo_trainer:GRPOTrainer._generate_and_score_completions",
)


def check(folder: Path, device: torch.device, name: str, value: float) -> None:
    def reward(prompts: list[str], log_metric: Any, **_: Any) -> list[float]:
        log_metric(name, value)
        return [0.0] * len(prompts)

    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2}
    run = arguments(folder, device, trl.GRPOConfig, max_steps=1, logging_steps=1, bf16=False, **sizes)
    prompts = datasets.Dataset.from_dict({"prompt": ["a b"] * 8})
    model = tiny_model("LlamaForCausalLM")
    trainer = trl.GRPOTrainer(model, reward, run, train_dataset=prompts, processing_class=tokenizer())
    trainer.train()
    got = trainer.state.log_history[0][name]
    assert got == value or name != "solved", f"'solved' was averaged with another metric: {got}, not {value}"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, "solved", 1.0)


def trigger(shared_tmp_path: Path, rank_device: torch.device, rank: int) -> None:
    check(shared_tmp_path, rank_device, *(("timeouts", 100.0) if rank else ("solved", 1.0)))
