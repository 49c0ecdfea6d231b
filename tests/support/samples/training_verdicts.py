"""Training that is hard to judge. Every test here passes, so that they can share their ranks."""

import contextlib
import copy
import random
from collections import UserDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from distrepro.invariants import assert_step_matches_reference, assert_training_matches_reference

pytestmark = pytest.mark.ranks(2, shared=True)


def fails(words):
    return pytest.raises(AssertionError, match=words)


def is_refused(words):
    return pytest.raises(ValueError, match=words)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def squares(model, batch):
    return (model(batch).float() - 1).square().mean()


class Layer(nn.Module):
    def __init__(self, function, weight=None):
        super().__init__()
        self.function = function
        self.weight = None if weight is None else nn.Parameter(weight)

    def forward(self, hidden):
        return self.function(self, hidden)


def network(*middle, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 2))
    for weight in model.parameters():
        dist.broadcast(weight.data, 0)
    torch.manual_seed(seed + 100 * dist.get_rank())
    return model


def plain_step(model, optimizer):
    optimizer.step()


def clipped_step(limit):
    def step(model, optimizer):
        nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()

    return step


def check(
    model,
    *,
    optimizer=adam,
    loss=squares,
    steps=None,
    wrap=DistributedDataParallel,
    own_optimizer=None,
    factor=lambda batch: 1,
    around=contextlib.nullcontext,
    step=plain_step,
    **options,
):
    """A usual loop, any part of which can be replaced."""
    steps = steps or [[torch.randn(4, 3, 8) for _ in range(3)] for _ in range(2)]

    def train(model):
        wrapped = wrap(model)
        made = (own_optimizer or optimizer)(wrapped)
        made, scheduler = made if isinstance(made, tuple) else (made, None)
        for batches in steps:
            for batch in batches:
                with around():
                    value = loss(wrapped, batch)
                (value * factor(batch) / len(batches)).backward()
            step(model, made)
            wrapped.zero_grad()
            if scheduler:
                scheduler.step()
            yield wrapped

    assert_training_matches_reference(model, steps, loss, train, optimizer=optimizer, **options)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_a_factor_under_adam_and_clipping(wrap):
    with fails("the gradient of 0.weight is 1.01 times"):
        check(network(), wrap=wrap, factor=lambda _: 1.0101)
    clipping = {"wrap": wrap, "max_grad_norm": 0.01}
    check(network(), step=clipped_step(0.01), **clipping)
    with fails("the gradient of 0.weight is 2 times"):
        check(network(), optimizer=sgd, factor=lambda _: 2, step=clipped_step(0.01), **clipping)
    with fails("clipping multiplies the gradient of 0.weight by"):
        check(network(), step=clipped_step(0.02), **clipping)
    with fails("times the expected value after clipping"):
        check(network(), **clipping)


def test_a_factor_in_one_parameter_or_in_a_hook():
    def step(model, optimizer):
        model[-1].bias.grad *= 2
        optimizer.step()

    def hooked(model):
        optimizer = adam(model)
        optimizer.register_step_pre_hook(
            lambda *_: setattr(model.module[0].bias, "grad", model.module[0].bias.grad * 3)
        )
        return optimizer

    with fails("the gradient of 2.bias is 2 times"):
        check(network(), step=step)
    with fails("the gradient of 0.bias is 3 times"):
        check(network(), own_optimizer=hooked)


def test_clipping_by_hand():
    def step(model, optimizer):
        norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
        for weight in model.parameters():
            weight.grad *= 0.01 / (norm + 1e-6)
        optimizer.step()

    with is_refused("every step is clipped in a way that cannot be watched"):
        check(network(), step=step, max_grad_norm=0.01)


def test_ranks_that_do_not_share_gradients():
    with fails("the ranks have diverged"):
        check(network(nn.Dropout()), wrap=lambda model: model)


def test_learning_rates():
    def cosine(model, length=100_000):
        optimizer = adam(model)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)

    def in_single_precision(model):
        return torch.optim.AdamW(model.parameters(), lr=torch.tensor(1e-3))

    check(network(), optimizer=cosine)
    check(network(), own_optimizer=in_single_precision)
    with fails("after step 2.*the learning rate of 0.weight is"):
        check(network(), optimizer=cosine, own_optimizer=lambda model: cosine(model, 50_000))
    with fails("look at its other settings"):
        check(network(), own_optimizer=lambda model: torch.optim.AdamW(model.parameters(), weight_decay=0.1))


def test_a_sum_at_half_the_rate_is_the_same_to_sgd():
    def halved(model):
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    check(network(), optimizer=sgd, own_optimizer=halved, factor=lambda _: 2)
    with fails("the learning rate of 0.weight is 0.05, expected 0.1"):
        check(network(), optimizer=sgd, own_optimizer=halved)


@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_a_small_parameter(optimizer):
    def model():
        return network(Layer(lambda layer, hidden: hidden + 1e-8 * layer.weight, torch.ones(())))

    def without_it(model):
        return optimizer(nn.ModuleList([model.module[0], model.module[-1]]))

    def zeroing_it(model, made):
        model[1].weight.grad.zero_()
        made.step()

    check(model(), optimizer=optimizer)
    with fails("1.weight is not trained"):
        check(model(), optimizer=optimizer, own_optimizer=without_it)
    with fails("the gradient of 1.weight is zero"):
        check(model(), optimizer=optimizer, step=zeroing_it)


def test_optimizers_that_step_otherwise():
    class Summing(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                dist.all_reduce(weight.grad)
                weight.grad /= 2
            super().step()

    def by_hand(model, optimizer):
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad

    def in_a_closure(model, optimizer):
        gradients = [weight.grad for weight in model.parameters()]
        model.zero_grad()
        optimizer.step(
            lambda: [setattr(w, "grad", g) for w, g in zip(model.parameters(), gradients, strict=True)]
        )

    def plain(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    check(network(), optimizer=plain, step=by_hand)
    check(
        network(),
        optimizer=plain,
        wrap=lambda model: model,
        own_optimizer=lambda m: Summing(m.parameters(), lr=0.1),
    )
    check(network(), step=in_a_closure)
    check(
        network(), own_optimizer=lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.AdamW, lr=1e-3)
    )
    check(network(nn.Dropout()), wrap=lambda model: DistributedDataParallel(copy.deepcopy(model)))


def test_master_copies_of_the_users_own():
    def of_masters(model):
        return adam(copy.deepcopy(model.module))

    def step(model, optimizer):
        pairs = list(zip(model.parameters(), optimizer.param_groups[0]["params"], strict=True))
        for weight, master in pairs:
            master.grad = weight.grad
        optimizer.step()
        for weight, master in pairs:
            weight.data.copy_(master)

    check(network(), own_optimizer=of_masters, step=step)
    with is_refused("whose gradients are 2 times as large"):
        check(network(), own_optimizer=of_masters, step=step, factor=lambda _: 2)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler(fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)

    def step(model, optimizer):
        scaler.step(optimizer)
        scaler.update()

    check(
        network(),
        own_optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=fused),
        factor=lambda _: scaler.scale(torch.ones(())),
        around=lambda: torch.autocast("cpu", torch.float16),
        step=step,
    )


RANDOM_LAYERS = {
    "module": nn.Dropout,
    "functional": lambda: Layer(lambda _, hidden: functional.dropout(hidden, 0.3)),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0.2, batch_first=True),
    "checkpointed": lambda: Layer(lambda _, x: checkpoint(functional.dropout, x.sin(), use_reentrant=False)),
    "python": lambda: Layer(lambda _, hidden: hidden * random.random()),
}


@pytest.mark.parametrize("layer", RANDOM_LAYERS)
def test_dropout(layer):
    wrap = fully_shard if layer == "module" else DistributedDataParallel

    def drawing_between_batches(batch):
        torch.rand(3)
        return 1

    check(network(RANDOM_LAYERS[layer]()), wrap=wrap, factor=drawing_between_batches)
    with fails("the gradient of 0.weight is 2 times"):
        check(network(RANDOM_LAYERS[layer]()), wrap=wrap, factor=lambda _: 2)


def test_other_randomness():
    def noisy(model, batch):
        return squares(model, batch + torch.randn_like(batch)) + squares(model, batch)

    def reseeding(model):
        torch.manual_seed(dist.get_rank())
        return DistributedDataParallel(model)

    check(network(nn.Dropout()), loss=noisy)
    check(network(nn.Dropout()), wrap=reseeding)
    check(network(nn.Dropout()).eval(), wrap=lambda model: DistributedDataParallel(model).train())
    with fails("train runs the model in evaluation mode"):
        check(network(nn.Dropout()), wrap=lambda model: DistributedDataParallel(model).eval())
    with is_refused("could not draw the same"):
        check(network(), loss=noisy, factor=lambda _: 1 + 0 * torch.rand(()))
    own = torch.Generator().manual_seed(0)
    with is_refused("a random generator of its own"):
        check(network(Layer(lambda _, hidden: hidden * torch.rand(8, generator=own))))


def test_a_gradient_that_rounding_decides_excuses_no_fault():
    with is_refused("rounding alone changes"):
        check(network(Layer(lambda _, hidden: (hidden * 1e7).sin())), factor=lambda _: 2)


def test_a_compiled_model():
    def compiled(model):
        return DistributedDataParallel(torch.compile(model, backend="eager", fullgraph=True))

    check(network(), wrap=compiled)
    check(network(nn.Dropout()), wrap=compiled)


def test_a_model_that_communicates_is_refused():
    def centred(_, hidden):
        dist.all_reduce(mean := hidden.detach().mean())
        return hidden - mean

    with is_refused("communicates"):
        check(network(Layer(centred)))


@pytest.mark.parametrize("told", ["by_loss", "by_dtype", "not_at_all"])
def test_autocast(told):
    def around():
        return torch.autocast("cpu", torch.bfloat16)

    def model():
        scalar = Layer(lambda layer, hidden: hidden * layer.weight, torch.ones(()))
        return network(RANDOM_LAYERS["attention"](), scalar)

    options = {
        "by_loss": {"loss": around()(squares)},
        "by_dtype": {"around": around, "dtype": torch.bfloat16},
        "not_at_all": {"around": around},
    }[told]
    check(model(), **options)
    with fails("the gradient of"):
        check(model(), factor=lambda _: 1.2, **options)


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD])
def test_sparse_gradients(kind, rank):
    torch.manual_seed(rank)
    options = {
        "optimizer": lambda model: kind(list(model.parameters()), lr=0.1),
        "loss": lambda model, batch: squares(lambda tokens: model(tokens)[:, 1:], batch),  # a row of zeros
        "steps": [[torch.randint(12, (2, 3))] for _ in range(4)],
    }
    check(nn.Embedding(12, 4, sparse=True), **options)
    with fails("the gradient of weight is 2 times"):
        check(nn.Embedding(12, 4, sparse=True), factor=lambda _: 2, **options)


def test_buffers(rank):
    def model():
        model = network(nn.BatchNorm1d(3), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
        model.register_buffer("mask", torch.tensor([0, -torch.inf]), persistent=False)
        return model

    def then(change):
        def step(model, optimizer):
            optimizer.step()
            change(model)

        return step

    check(model())
    with fails("rank 1: the buffer 1.running_var is not finite"):
        check(model(), step=then(lambda model: model[1].running_var.mul_(torch.nan if rank else 1)))
    with fails("the buffer mask is not finite"):
        check(model(), step=then(lambda model: model.mask.fill_(torch.nan)))
    with fails("diverged in the buffer mask"):
        check(model(), step=then(lambda model: model.mask.add_(rank)))
    with fails("the buffer 1.running_mean was not updated"):
        check(model(), step=then(lambda model: model[1].reset_running_stats()))


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def picked(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def tokens(labels):
    return (labels != -100).sum()


CLASS_WEIGHTS = torch.arange(1.0, 10)
LOSSES = {  # each with what it is a mean of
    "plain": (entropy, tokens),
    "shifted": (lambda x, y: entropy(x[:, :-1], y[:, 1:]), lambda y: tokens(y[:, 1:])),
    "transposed": (lambda x, y: functional.cross_entropy(x.transpose(1, 2), y), tokens),
    "smoothed": (lambda x, y: entropy(x, y, label_smoothing=0.1), tokens),
    "weighted": (lambda x, y: entropy(x, y, weight=CLASS_WEIGHTS), lambda y: CLASS_WEIGHTS[y[y >= 0]].sum()),
    "summed": (lambda x, y: entropy(x, y, reduction="sum") / tokens(y), tokens),
    "summed_by_int": (lambda x, y: 1 / int(tokens(y)) * entropy(x, y, reduction="none").sum(), tokens),
    "indexed": (lambda x, y: picked(x, y)[y != -100].mean(), tokens),
    "masked": (lambda x, y: (picked(x, y) * (y != -100) / tokens(y)).sum(), tokens),
    "by_row": (lambda x, y: ((picked(x, y) * (y >= 0)).sum(1) / (y >= 0).sum(1)).mean(), len),
    "penalised": (lambda x, y: 0.5 * entropy(x, y).float().mean() + x[0, 0].square().sum() / 100, tokens),
}


def check_padded(name, by_size, pack=tuple, loss=None):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Embedding(9, 9)
    torch.manual_seed(rank + 1)
    inputs, labels = torch.randint(9, (2, 2 + rank, 6))
    labels[:, 2 + 3 * rank :] = -100
    size = torch.tensor(float(LOSSES[name][1](labels)))
    dist.all_reduce(total := size.clone())

    def mean(model, batch):
        inputs, labels = batch if isinstance(batch, tuple) else batch.values()
        return (loss or LOSSES[name][0])(model(inputs), labels)

    batch = (inputs, labels) if pack is tuple else pack(inputs=inputs, labels=labels)
    check(model, loss=mean, steps=[[batch]], factor=lambda _: 2 * size / total if by_size else 1)


@pytest.mark.parametrize("name", LOSSES)
def test_padded_labels(name):
    check_padded(name, by_size=True)
    with fails("it matches a mean of means"):
        check_padded(name, by_size=False)


def test_padded_labels_in_other_batches_and_losses():
    for pack in (dict, UserDict):
        check_padded("shifted", by_size=True, pack=pack)
    with is_refused("pass size: labels are padded"):
        check_padded("plain", True, loss=lambda x, y: checkpoint(entropy, x, y, use_reentrant=True))
    with is_refused("pass size: the loss adds up means"):
        check_padded("plain", True, loss=lambda x, y: entropy(x, y) + x.mean())


def test_one_step_with_dropout_and_faults_that_are_small():
    def run(model, change):
        batch = torch.randn(4, 3, 8)

        def step(model, optimizer):
            wrapped = DistributedDataParallel(model)
            squares(wrapped, batch).backward()
            change(model)
            optimizer.step()

        assert_step_matches_reference(model, [batch], squares, step)

    run(network(nn.Dropout()), lambda model: None)
    with fails("the buffer 1.running_var is not finite"):
        run(network(nn.BatchNorm1d(3)), lambda model: model[1].running_var.fill_(torch.nan))
    small = Layer(lambda layer, hidden: hidden + 1e-6 * layer.weight, torch.zeros(()))
    with fails(r"\['1.weight'\] is not trained"):
        run(network(small), lambda model: setattr(model[1].weight, "grad", None))
