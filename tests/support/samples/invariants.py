"""Each invariant without a fault, and with one planted."""

import dataclasses
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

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
    assert_replicas_agree([1, torch.ones(0, 3 + rank * faulty)])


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


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


@both_ways
@pytest.mark.ranks(4)
def test_samples_on_a_mesh(faulty, rank):
    seen = [0, 2, 4, 6] if faulty and rank == 3 else range(rank // 2, 8, 2)
    assert_each_sample_once(seen, range(8), group=grid()["dp"])


@both_ways
@pytest.mark.ranks(4)
def test_large_replicas_in_a_group(faulty, rank):
    weights = torch.full((300, 400), rank // 2, dtype=torch.bfloat16).t()
    weights[399, 250] += faulty and rank == 3
    assert_replicas_agree({"w": weights, "step": 1}, group=grid()["tp"].get_group())


@both_ways
@pytest.mark.ranks(framework="jax")
def test_jax_replicas(faulty, rank):
    import jax.numpy

    assert_replicas_agree(jax.numpy.full(2, rank * faulty, "bfloat16"))


@pytest.mark.ranks(4)
def test_step_in_a_group(rank):
    group, batch = grid()["dp"], torch.full((2,), rank + 1.0)

    def step(model, optimizer):
        wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group.get_group())
        wrapped(batch).sum().backward()
        optimizer.step()

    model = torch.nn.Linear(2, 1)
    assert_step_matches_reference(model, [batch], lambda model, batch: model(batch).sum(), step, group=group)


@pytest.mark.ranks(4)
def test_a_whole_mesh():
    assert_replicas_agree(1, group=grid())


def test_a_group_without_this_rank():
    assert_replicas_agree(1, group=dist.new_group([0]))


def test_step_with_a_stale_optimizer(rank):
    batch = torch.full((2,), rank + 1.0)

    def step(model, optimizer):
        fully_shard(model)
        model(batch).sum().backward()
        optimizer.step()

    model = torch.nn.Linear(2, 2)
    assert_step_matches_reference(model, [batch], lambda model, batch: model(batch).sum(), step)


@both_ways
@pytest.mark.parametrize("new_size", [1, 3])
@pytest.mark.ranks(shared=True)
def test_resized(faulty, new_size, rank, world_size):
    def resumed(folder):
        assert dist.get_world_size() == world_size == new_size
        return torch.tensor([1, 2 + (faulty and rank == new_size - 1)])

    assert_resume_matches(lambda _: torch.tensor([1, 2]), resumed, world_size=new_size)
    assert_resume_matches(lambda _: [rank, world_size], lambda _: [rank, new_size])


def test_resized_from_values_that_differ(rank):
    assert_resume_matches(lambda _: [rank], lambda _: [rank], world_size=1)


def test_resized_past_the_check(world_size):
    if world_size == 2:
        assert_resume_matches(lambda _: [1], lambda _: [2], world_size=1)


def test_resized_in_two_ways(rank):
    assert_resume_matches(lambda _: [1], lambda _: [1], world_size=3 + rank)


def test_resized_to_nothing():
    assert_resume_matches(lambda _: [1], lambda _: [1], world_size=0)


@dataclasses.dataclass
class Progress:
    losses: torch.Tensor


def test_values_that_show_nothing():
    nothing = [None, "", {"a": [[], None, {}]}, torch.ones(0, 3), iter([]), {}.values(), torch.nn.ReLU()]
    for value in [*nothing, Progress(torch.ones(0))]:
        with pytest.raises(ValueError, match="has nothing to compare"):
            assert_replicas_agree(value)
    with pytest.raises(ValueError, match=r"\[1\]\['weight'\] is on the meta device on rank 1"):
        assert_replicas_agree([1, torch.nn.Linear(2, 2, device="meta" if dist.get_rank() else "cpu")])
    assert_replicas_agree([0, torch.nn.Parameter(torch.ones(0)), None, Progress(torch.ones(2))])


def test_resume_of_nothing():
    assert_resume_matches(lambda _: {"weights": [torch.ones(0)]}, lambda _: {"weights": [torch.ones(0)]})


@both_ways
def test_resume_with_an_idle_rank(faulty, rank):
    assert_resume_matches(lambda _: [] if rank else [4], lambda _: [] if rank or faulty else [4])


@both_ways
def test_buffer_that_is_not_persistent(faulty, rank):
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].register_buffer("scale", torch.tensor(1.0 + rank * faulty), persistent=False)
    assert_replicas_agree(model)
