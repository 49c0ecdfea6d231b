"""Real training, sound and with planted faults, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from distrepro.invariants import assert_training_matches_reference

pytestmark = pytest.mark.ranks(2)


def new_model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))


def data(share):
    """Three steps of two micro-batches, whose rows differ in number by rank."""
    generator = torch.Generator().manual_seed(share)
    return [[torch.randn(rows + 2 * share, 4, generator=generator) for rows in (1, 3)] for _ in range(3)]


def loss(model, batch):
    return (model(batch).float() - 1).square().mean()


def sgd(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def adam_with_warm_up(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)


def loop(model, steps, made, fault=None, group=None, max_grad_norm=None):
    optimizer, scheduler = made
    ranks = dist.get_world_size(group)
    for number, step in enumerate(steps):
        rows = torch.tensor(sum(map(len, step)))
        dist.all_reduce(rows, group=group)
        for batch in step[: 1 if fault == "lost" and number == 1 else None]:
            share = 1 / len(step) if fault == "means" else len(batch) * ranks / rows.item()
            (loss(model, batch) * share * (ranks if fault == "sum" else 1)).backward()
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        if fault != "late" or number != 2:
            optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        yield model


def sharded_in_bf16(model):
    return fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": fully_shard, "bf16": sharded_in_bf16}
faults = pytest.mark.parametrize("fault", ["sound", "sum", "means", "lost", "late"])


@faults
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.ranks(shared=True)
def test_training(wrapper, fault, rank):
    def train(model):
        model = WRAPPERS[wrapper](model)
        yield from loop(model, data(rank), sgd(model), fault)

    dtype = torch.bfloat16 if wrapper == "bf16" else None
    assert_training_matches_reference(new_model(), data(rank), loss, train, optimizer=sgd, dtype=dtype)


@faults
@pytest.mark.ranks(4)
def test_mesh(fault, rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    steps = data(rank // 2)

    def train(model):
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        yield from loop(model, steps, sgd(model), fault, mesh["dp"].get_group())

    assert_training_matches_reference(new_model(), steps, loss, train, optimizer=sgd, group=mesh["dp"])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.ranks(3)
def test_adam_with_clipping(wrapper, rank):
    def train(model):
        model = WRAPPERS[wrapper](model)
        for trained in loop(model, data(rank), adam_with_warm_up(model), max_grad_norm=0.1):
            yield trained if wrapper == "ddp" else trained.state_dict()

    assert_training_matches_reference(
        new_model(), data(rank), loss, train, optimizer=adam_with_warm_up, max_grad_norm=0.1
    )


@pytest.mark.parametrize("fault", ["sound", "lost"])
def test_gradient_of_noise(fault, rank):
    """Centring cancels the last bias's gradient, and Adam makes full steps of the rounding that is left."""

    def train(model):
        yield from loop(DistributedDataParallel(model), data(rank + 1), adam_with_warm_up(model), fault)

    model = new_model()
    model.register_forward_hook(lambda module, inputs, output: output - output.mean(0))
    assert_training_matches_reference(model, data(rank + 1), loss, train, optimizer=adam_with_warm_up)


@pytest.mark.parametrize("unused", ["skipped", "zero", "by_rank"])
def test_unused_parameter(unused, rank):
    def train(model):
        wrapped, made = DistributedDataParallel(model, find_unused_parameters=True), adam_with_warm_up(model)
        if unused == "zero" or (unused == "by_rank" and rank):
            made[0].register_step_pre_hook(lambda *_: setattr(model.spare, "grad", torch.zeros(2)))
        yield from loop(wrapped, data(rank), made)

    model = new_model()
    model.spare = torch.nn.Parameter(torch.ones(2))
    assert_training_matches_reference(model, data(rank), loss, train, optimizer=adam_with_warm_up)


def test_sizes_in_tokens(rank):
    batch = {"inputs": data(rank)[0][0][:1].expand(4, 4) * torch.arange(4.0)[:, None], "used": 1 + 3 * rank}

    def mean(model, batch):
        return loss(model, batch["inputs"][: batch["used"]])

    def train(model):
        wrapped = DistributedDataParallel(model)
        (mean(wrapped, batch) * batch["used"] * 2 / 5).backward()
        optimizer, _ = sgd(model)
        optimizer.step()
        yield wrapped

    assert_training_matches_reference(
        new_model(), [[batch]], mean, train, optimizer=sgd, size=lambda batch: batch["used"]
    )


def tiny_steps(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-10)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 1)


@pytest.mark.parametrize(
    "mistake",
    "stale unseeded few many same tiny no_steps uneven flat wrapped no_generator".split(),  # noqa: SIM905
)
def test_mistake(mistake, rank):
    steps, optimizer = data(0 if mistake == "same" else rank), tiny_steps if mistake == "tiny" else sgd

    def train(model):
        early = optimizer(model)
        fully_shard(model)
        run = {"few": steps[:2], "many": steps * 2}.get(mistake, steps)
        yield from loop(model, run, early if mistake == "stale" else optimizer(model))

    model = new_model(rank * (mistake == "unseeded"))
    assert_training_matches_reference(
        fully_shard(model) if mistake == "wrapped" else model,
        {"no_steps": [], "uneven": steps[rank:], "flat": steps[0]}.get(mistake, steps),
        loss,
        (lambda model: None) if mistake == "no_generator" else train,
        optimizer=optimizer,
    )
