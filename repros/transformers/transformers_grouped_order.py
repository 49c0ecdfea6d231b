"""Each rank draws an epoch's whole order, and takes its own batches of it. The sampler that groups by length
draws from torch's global generator. A collator that masks tokens uses that too, and uses more of it for a
longer batch. From the second epoch on, the ranks so draw different orders.

Related, for evaluation: https://github.com/huggingface/transformers/pull/48025
"""

from pathlib import Path
from typing import Any

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import Recorder, arguments

CASE = Case(
    id="transformers-grouped-order",
    package="transformers",
    title="With group_by_length and a random collator, the ranks disagree on an epoch's order",
    kind="silent",
    when="Training groups rows by length, and something draws random numbers on the CPU for each token, as "
    "the collator for masked language models does without loader workers.",
    harm="From the second epoch on, some rows are trained on twice and others not at all.",
    symptom=r"the second epoch missed the rows",
    requires=["accelerate"],
    found_by="trainer",
    features=["trainer"],
    signs=["group_by_length"],
    at_fault="transformers.trainer:Trainer._get_train_sampler",
)


def check(folder: Path, device: torch.device, masks: bool) -> None:
    def collate(batch: list[Any]) -> dict[str, torch.Tensor]:
        torch.rand(masks * sum(len(row["input_ids"]) for row in batch))
        return {"x": torch.tensor([row["x"] for row in batch])}

    rows, model = [{"x": x, "input_ids": [1] * (1 + x)} for x in range(24)], Recorder()
    run = arguments(folder, device, num_train_epochs=2, remove_unused_columns=False)
    run.group_by_length, run.train_sampling_strategy = True, "group_by_length"  # its old name and its new one
    transformers.Trainer(model, run, collate, rows).train()
    by_rank: list[Any] = [None] * run.world_size
    torch.distributed.all_gather_object(by_rank, model.rows_seen[len(rows) // run.world_size :])
    missed = set(range(len(rows))).difference(*by_rank)
    assert not missed, f"the second epoch missed the rows {sorted(missed)}"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, masks=False)


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, masks=True)
