"""The first rank writes the reference model's log-probabilities to a file beside the dataset's cache, and
every rank then opens it. A dataset in memory has no cache, so each process looks in a temporary folder of its
own, and only the first finds the file.

Related, in one process: https://github.com/huggingface/trl/issues/6291
"""

from pathlib import Path

import datasets
import torch
import trl

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import arguments, tiny_model
from distrepro_repros.trl._words import tokenizer

CASE = Case(
    id="trl-precompute-in-memory",
    package="trl",
    title="DPO cannot precompute reference log-probabilities for a dataset in memory",
    kind="crash",
    when="DPOTrainer has precompute_ref_log_probs=True on several ranks, and its dataset comes from "
    "from_dict, from_list or from_pandas.",
    harm="Every rank but the first raises FileNotFoundError as the trainer is built.",
    symptom=r"FileNotFoundError: .*hf_datasets-\w+/cache-\w+\.arrow",
    requires=["requests"],  # trl imports it without declaring it
    found_by="trl",
    features=["trainer"],
    signs=["precompute_ref_log_probs"],
    at_fault="trl.trainer.dpo_trainer:DPOTrainer._precompute_ref_logps",
)


def check(folder: Path, device: torch.device, precomputes: bool) -> None:
    run = arguments(
        folder, device, trl.DPOConfig, max_steps=1, bf16=False, precompute_ref_log_probs=precomputes
    )
    pairs = datasets.Dataset.from_list([{"prompt": "a ", "chosen": "b ", "rejected": "c "}] * 12)
    model, reference = (tiny_model("LlamaForCausalLM") for _ in range(2))
    trainer = trl.DPOTrainer(model, reference, args=run, train_dataset=pairs, processing_class=tokenizer())
    loss = trainer.train().training_loss
    assert abs(loss - 0.6931) < 1e-3, f"the first loss is {loss}, expected log 2"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, precomputes=False)


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, precomputes=True)
