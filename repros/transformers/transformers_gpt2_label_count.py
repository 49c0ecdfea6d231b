"""`Trainer` divides a step's summed loss by the number of its labels. A causal model never predicts a row's
first label, so that one must not count. Later releases leave it out for models whose class names their loss.
`GPT2LMHeadModel` does not.

The change for other models: https://github.com/huggingface/transformers/pull/46204
"""

from pathlib import Path

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import arguments, plain_gradient, trained_gradient

CASE = Case(
    id="transformers-gpt2-label-count",
    package="transformers",
    title="Trainer counts a label that GPT-2 never predicts",
    kind="silent",
    when="GPT-2 is trained on rows whose first label is not masked, as the stock collator gives them.",
    harm="The loss and the gradient are too small by one part in a row's length, so perplexity reads too low "
    "on short rows.",
    symptom=r"the gradient is divided by five labels in a row, and not four",
    requires=["accelerate"],
    found_by="trainer",
    features=["trainer"],
    signs=["gpt2", "GPT2LMHeadModel"],
    at_fault="transformers.trainer:Trainer._get_num_items_in_batch",
)


def check(folder: Path, device: torch.device, first_label: int) -> None:
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    model = transformers.GPT2LMHeadModel(config)
    row = {"input_ids": torch.tensor([1, 2, 3, 4, 5]), "labels": torch.tensor([first_label, 2, 3, 4, 5])}
    expected = plain_gradient(model, [row], lambda model, batch: model(**batch).loss)
    run = arguments(folder, device, max_steps=1, average_tokens_across_devices=False)
    ratio = (
        trained_gradient(transformers.Trainer(model, run, train_dataset=[row] * 12)).norm() / expected.norm()
    )
    assert abs(ratio - 4 / 5) > 1e-3, "the gradient is divided by five labels in a row, and not four"
    assert abs(ratio - 1) < 1e-3, f"the gradient is {ratio:.3f} times the right one"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, first_label=-100)


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, first_label=1)
