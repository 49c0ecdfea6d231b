"""What the example of Trainer in docs/invariants.md needs. The test appends that example."""
# ruff: noqa: F401

import copy

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, default_data_collator

from distrepro.invariants import assert_training_matches_reference


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.fixture
def model():
    """With dropout, and in evaluation mode, as a model is when it has been loaded."""
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config).eval()


@pytest.fixture
def rows():
    tokens = torch.randint(16, (6, 8), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(8) >= torch.tensor([[2], [7], [8], [3], [4], [6]]), -100)
    return [{"input_ids": inputs, "labels": wanted} for inputs, wanted in zip(tokens, labels, strict=True)]
