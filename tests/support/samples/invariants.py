"""Each invariant without a fault, and with one planted."""

import os

import pytest
import torch
import torch.distributed as dist

from distrepro.invariants import (
    assert_each_sample_once,
    assert_replicas_agree,
    assert_resume_matches,
    assert_step_matches_reference,
)

pytestmark = pytest.mark.ranks
both_ways = pytest.mark.parametrize("faulty", [False, True], ids=["sound", "faulty"])


@both_ways
@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.ranks(framework=name)) for name in ("torch", "jax")]
)
def test_samples(framework, faulty, rank):
    assert_each_sample_once(torch.tensor([0, 1, 2] if rank == 0 else [3, 4, 0 if faulty else 5]), range(6))


@both_ways
def test_replicas(faulty, rank):
    model = torch.nn.Linear(2, 1)
    for weight in model.parameters():
        dist.broadcast(weight.data, 0)
    model.bias.data.fill_(rank * faulty)
    assert_replicas_agree(model)


def train(batches, reduce):
    def loss(model, batch):
        return model(batch).square().sum()

    def step(model, optimizer):
        for batch in batches:
            (loss(model, batch) / len(batches)).backward()
        reduce(model.weight.grad)
        optimizer.step()

    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data.fill_(1)
    assert_step_matches_reference(model, batches, loss, step)


@both_ways
def test_step(faulty, rank):
    def reduce(gradient):
        dist.all_reduce(gradient)
        gradient /= 1 if faulty else 2

    train([torch.ones(2) * (rank + 1), torch.ones(2)], reduce)


def test_step_on_equal_data():
    train([torch.ones(2)], lambda gradient: None)


@both_ways
@pytest.mark.parametrize("scale", [1e-3, 5e-6])
def test_small_step(faulty, scale, rank):
    batch = torch.full((4,), rank + 1.0)

    def loss(model, batch):
        return model(batch).sum() * scale

    def step(model, optimizer):
        if not faulty:
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            loss(wrapped, batch).backward()
            optimizer.step()

    model = torch.nn.Linear(4, 1)
    for weight in model.parameters():
        torch.nn.init.ones_(weight)
    assert_step_matches_reference(model, [batch], loss, step, rtol=scale * 2)


def test_step_below_rounding(rank):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    batches = [torch.tensor([1e-9 * (rank + 1)])]
    assert_step_matches_reference(model, batches, lambda model, batch: model(batch).sum(), lambda *_: None)


@both_ways
def test_replica_dtypes(faulty, rank):
    assert_replicas_agree({"w": torch.ones(2, dtype=torch.bfloat16 if faulty and rank else torch.float32)})


@both_ways
def test_replica_shapes(faulty, rank):
    assert_replicas_agree(torch.ones(0, 3 + rank * faulty))


@both_ways
def test_resumed_dtype(faulty):
    assert_resume_matches(lambda _: torch.ones(1).half(), lambda _: torch.ones(1) if faulty else [1.0])


LEFT_IN_MEMORY = {}


@both_ways
def test_resume(faulty, rank, shared_tmp_path):
    (shared_tmp_path / str(os.getpid())).touch()

    def uninterrupted(folder):
        (folder / f"position{rank}").write_text("3")
        LEFT_IN_MEMORY["position"] = 3
        return [3, 4, 5]

    def resumed(folder):
        assert len(list(shared_tmp_path.iterdir())) > 2
        saved = int((folder / f"position{rank}").read_text())
        start = LEFT_IN_MEMORY.get("position", 0) if faulty and rank else saved
        return list(range(start, 6))

    assert_resume_matches(uninterrupted, resumed)


@both_ways
def test_uninitialised_memory(faulty, nan_memory):
    assert_replicas_agree(torch.empty(3) if faulty else torch.zeros(3))
