"""`Trainer` takes a `forward` with `**kwargs` for one that divides its loss by `num_items_in_batch`, the
label count of the whole step. It then multiplies the loss by the number of ranks to undo DDP's averaging, and
does not divide it by the accumulation steps. Many heads, such as these classifiers, take `**kwargs`, ignore
the count and return one batch's mean. The report is about accumulation. The verdicts are for ranks alone,
since some releases also scale accumulated gradients wrongly for another reason. Which heads take `**kwargs`
differs by release: XLNet's and ModernBERT's did long before Llama's and BERT's.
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
    id="transformers-47688",
    package="transformers",
    title="Trainer multiplies a classifier's gradient by the number of ranks",
    link="https://github.com/huggingface/transformers/issues/47688",
    kind="silent",
    when="A classifier or a reward model, whose head ignores num_items_in_batch, trains on several ranks "
    "with average_tokens_across_devices, or with gradient accumulation.",
    harm="The logged loss and the gradient are several times too large, so clipping sets in too early.",
    symptom=r"the classifier's gradient is \d+ times the right one",
    requires=["accelerate"],
    variants={"family": ["Bert", "Llama", "XLNet"]},
    found_by="trainer",
    workaround="For such a head, set trainer.model_accepts_loss_kwargs = False before training.",
    features=["trainer"],
    signs=[
        "AutoModelForSequenceClassification",
        "AutoModelForTokenClassification",
        "AutoModelForMultipleChoice",
        "AutoModelForImageClassification",
        "RewardTrainer",
        "num_labels",
    ],
    at_fault="transformers.trainer:Trainer.compute_loss",
)

WITHOUT_DROPOUT: dict[str, dict[str, float]] = {
    "Bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "Llama": {},
    "XLNet": {"dropout": 0.0, "summary_last_dropout": 0.0, "d_model": 8, "n_head": 2, "d_inner": 8},
}


def check(folder: Path, device: torch.device, family: str, over: str, declines_count: bool = False) -> None:
    settings, factor = loss_scaling(over)
    texts = text_rows(torch.distributed.get_world_size())
    rows = [{**row, "labels": torch.tensor(index % 2)} for index, row in enumerate(texts)]
    classifier = tiny_model(f"{family}ForSequenceClassification", 0, **WITHOUT_DROPOUT[family])
    expected = plain_gradient(classifier, rows, lambda model, batch: model(**batch).loss)
    one_step = arguments(folder, device, max_steps=1, **settings)
    trainer = transformers.Trainer(classifier, one_step, train_dataset=rows)
    if declines_count:
        trainer.model_accepts_loss_kwargs = False
    assert_not_scaled("the classifier's gradient", trained_gradient(trainer), expected, factor)


def control(shared_tmp_path: Path, rank_device: torch.device, family: str) -> None:
    check(shared_tmp_path, rank_device, family, over="nothing")


def trigger(shared_tmp_path: Path, rank_device: torch.device, family: str) -> None:
    check(shared_tmp_path, rank_device, family, over="ranks")


def workaround(shared_tmp_path: Path, rank_device: torch.device, family: str) -> None:
    check(shared_tmp_path, rank_device, family, over="ranks", declines_count=True)
