"""accelerate and `Trainer` as a user starts them, with no word of the CPU or of a backend."""

import pytest
import torch
from accelerate import Accelerator, PartialState
from transformers import Trainer, TrainingArguments

from distrepro.invariants import assert_replicas_agree

pytestmark = pytest.mark.ranks
ZERO = {
    "train_micro_batch_size_per_gpu": "auto",
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000},
}


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


@pytest.mark.parametrize("first", [Accelerator, PartialState])
def test_accelerate(first, rank):
    assert first().num_processes == 2
    assert Accelerator().gather(torch.tensor([rank])).tolist() == [0, 1]


@pytest.mark.ranks(framework=None)
def test_accelerate_starts_the_group():
    assert Accelerator().num_processes == torch.distributed.get_world_size() == 2


@pytest.mark.parametrize(
    ("options", "wrapper"),
    [
        ({}, "DistributedDataParallel"),
        ({"ddp_backend": "gloo"}, "DistributedDataParallel"),
        ({"deepspeed": ZERO}, "DeepSpeedEngine"),
    ],
    ids=["plain", "gloo", "deepspeed"],
)
def test_trainer(options, wrapper, shared_tmp_path):
    if "deepspeed" in options:
        from distrepro.frameworks import deepspeed

        deepspeed.start()
    arguments = TrainingArguments(shared_tmp_path, max_steps=2, optim="sgd", report_to="none", **options)
    trainer = Trainer(Model(2, 2), arguments, train_dataset=[{"x": torch.randn(2)} for _ in range(32)])
    trainer.train()
    assert (arguments.world_size, type(trainer.model_wrapped).__name__) == (2, wrapper)
    assert_replicas_agree(trainer.model)
