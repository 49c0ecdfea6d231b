"""What the example of Trainer in docs/invariants.md needs. The test appends that example."""
# ruff: noqa: F401

import copy

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, default_data_collator

from distrepro.invariants import assert_training_matches_reference


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.fixture
def model():
    """With dropout, and in evaluation mode, as a model is when it has been loaded."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, attention_dropout=0.2)).eval()


@pytest.fixture
def rows():
    tokens = torch.randint(16, (6, 8), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(8) >= torch.tensor([[2], [7], [8], [3], [4], [6]]), -100)
    return [{"input_ids": inputs, "labels": wanted} for inputs, wanted in zip(tokens, labels, strict=True)]
