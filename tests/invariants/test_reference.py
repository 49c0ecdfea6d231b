import copy

import pytest
import torch

from distrepro.invariants.training.models import full_weights
from distrepro.invariants.training.norms import tensor_difference
from distrepro.invariants.training.reference import Reference


class Attention(torch.nn.Module):
    """The keys' bias and the last one have gradients that are zero, up to rounding."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(30, 8)
        self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = torch.nn.LayerNorm(8)
        self.head = torch.nn.Linear(8, 30, bias=False)
        self.head.weight = self.embedding.weight
        self.shift = torch.nn.Parameter(torch.zeros(1))
        self.unused = torch.nn.Parameter(torch.ones(2))

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        return self.head(self.norm(self.attention(hidden, hidden, hidden)[0])) + self.shift


def loss(model, tokens):
    return torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def step_on_whole_batch(model, optimizer, batches, dtype=None, scale=1):
    computing = copy.deepcopy(model).to(dtype or torch.float32)
    (loss(computing, torch.cat(batches)) * scale).backward()
    for weight, computed in zip(model.parameters(), computing.parameters(), strict=True):
        weight.grad = None if computed.grad is None else computed.grad.float()
    optimizer.step()


def batches():
    return [torch.randint(30, (rows, 5)) for rows in (1, 4, 2)]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("make", [sgd, adam])
def test_other_rounding_is_no_difference(make, dtype):
    for seed in range(10):
        torch.manual_seed(seed)
        model = Attention()
        reference, optimizer = Reference(model, make, dtype=dtype), make(model)
        for _ in range(3):
            data = batches()
            reference.step(data, loss, [len(batch) for batch in data])
            step_on_whole_batch(model, optimizer, data, dtype)
            assert reference.difference(full_weights(model)) is None, seed


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("make", [sgd, adam])
def test_a_mean_of_means_is_a_difference(make, dtype):
    torch.manual_seed(0)
    model, data = Attention(), batches()
    reference = Reference(model, make, dtype=dtype)
    reference.step(data, loss)
    step_on_whole_batch(model, make(model), data, dtype)
    assert reference.difference(full_weights(model)).startswith("embedding.weight has an update that is off")


def test_a_difference_is_put_in_words():
    torch.manual_seed(0)
    model, data = Attention(), batches()
    reference = Reference(model, sgd)
    reference.step(data, loss, [len(batch) for batch in data])
    assert reference.difference(full_weights(model)) == "embedding.weight was not updated"
    step_on_whole_batch(model, sgd(model), data, scale=3)
    assert "embedding.weight has an update that is 3 times" in reference.difference(full_weights(model))
    right = reference.weights
    for name, wrong, words in [
        ("unused", torch.zeros(2), "moved by 1.41, and should not have moved"),
        ("shift", torch.tensor([torch.nan]), "is not finite"),
        ("shift", torch.zeros(2), "has the shape [2], expected [1]"),
        ("head.weight", reference.initial["embedding.weight"], "was not updated"),
    ]:
        assert reference.difference({**right, name: wrong}) == f"{name} {words}"
    assert reference.difference({}) == "shift is missing"


@pytest.mark.parametrize("measures_noise", [False, True])
def test_nothing_matches_a_reference_that_has_overflowed(measures_noise):
    reference = Reference(torch.nn.Linear(2, 1, bias=False), sgd, measures_noise=measures_noise)
    reference.step([torch.ones(2)], lambda model, batch: model(batch).sum() * torch.inf)
    assert reference.difference(reference.initial) == "weight is not finite in the reference"


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
def test_a_copy_goes_on_alone_with_its_schedule_and_clipping():
    def scheduled(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.0)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    first = Reference(model, scheduled, max_grad_norm=1.0)
    second = copy.deepcopy(first)
    for _ in range(2):
        second.step([torch.tensor([3.0, 4.0])], lambda model, batch: model(batch).sum())
    assert not first.weights["weight"].any()
    torch.testing.assert_close(second.weights["weight"], torch.tensor([[-0.9, -1.2]]))
    assert (second.norm, second.steps, second.loss) == pytest.approx((5, 2, -5))
    assert second.gradients["weight"].tolist() == [[3, 4]]


@pytest.mark.parametrize(("unused", "decays"), [("skip", False), ("zero", True)])
def test_an_unused_parameter(unused, decays):
    reference = Reference(Attention(), adam)
    reference.step(batches(), loss, unused=unused)
    assert bool((reference.weights["unused"] < 1).all()) == decays


def test_adam_may_move_a_weight_whose_gradient_cancels_but_not_a_row_that_is_unused():
    model = torch.nn.Embedding(3, 2)
    reference = Reference(model, adam, dtype=torch.bfloat16)
    slopes = [torch.ones(2, 2), torch.tensor([[1.0, -1.0], [1.0, 1.0]])]
    reference.step(slopes, lambda model, slope: (model(torch.arange(2)) * slope).sum())
    for place, is_allowed in [((0, 1), True), ((2, 1), False)]:
        weight = reference.weights["weight"].clone()
        weight[place] += 0.01
        assert (reference.difference({"weight": weight}) is None) == is_allowed


def test_tensor_difference():
    expected = torch.tensor([3.0, 4.0])
    assert tensor_difference(expected + 1e-4, expected, 1e-3) is None
    assert tensor_difference(expected / 2, expected, 1e-3) == "is 0.5 times the expected value"
    assert tensor_difference(expected.flip(0), expected, 1e-3).startswith("is off by 0.283 of its norm")
    assert tensor_difference(expected * torch.nan, expected * torch.nan, 1e-3)
    assert tensor_difference(expected * 1e-9, expected * 0, 1e-3)
    assert tensor_difference(expected * 1e-9, expected * 0, 1e-3, noise=1e-8) is None


def test_full_weights_go_by_the_plain_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = torch.nn.ModuleDict({"module": checkpoint_wrapper(torch.nn.Linear(1, 1))})
    assert list(full_weights(torch.compile(model))) == ["module.weight", "module.bias"]
