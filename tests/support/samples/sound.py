"""Tests that must all pass: the group's set-up, and collectives that only look like a mismatch."""

import contextlib
import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.ranks


def assert_only_loopback():
    sockets = psutil.Process().net_connections("inet")
    assert any(each.status == "LISTEN" for each in sockets)
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.mark.ranks([1, 3])
def test_the_group_is_ready(rank, world_size, rank_device):
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank, world_size, "gloo")
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK")] == [str(rank)] * 2
    assert [os.environ[name] for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")] == [str(world_size)] * 2
    assert rank_device == torch.device("cpu")
    assert_only_loopback()


def test_folders(rank, tmp_path, shared_tmp_path):
    (shared_tmp_path / str(rank)).write_text(str(tmp_path))
    dist.barrier()
    assert len({path.read_text() for path in shared_tmp_path.iterdir()}) == 2


@pytest.mark.ranks(framework=None)
@pytest.mark.parametrize("method", ["env://", "tcp://localhost:{MASTER_PORT}"], ids=["env", "tcp"])
def test_its_own_group(rank, world_size, method):
    assert not dist.is_initialized()
    dist.init_process_group("gloo", method.format(**os.environ), rank=rank, world_size=world_size)
    dist.barrier()
    assert_only_loopback()


def test_starting_the_group_again(rank):
    for _ in range(3):
        dist.destroy_process_group()
        time.sleep(0.1 * rank)
        dist.init_process_group("gloo")
        dist.barrier()


def test_meta_tensors_reach_no_peer(rank):
    if rank:
        with contextlib.suppress(NotImplementedError):  # torch 2.6 has no kernel for them
            dist.all_reduce(torch.ones(2, device="meta"))
    dist.barrier()


@settings(max_examples=5, deadline=None)
@given(size=st.integers(1, 1000))
def test_hypothesis_draws_alike(size):
    dist.all_reduce(torch.ones(size))


@pytest.mark.ranks(framework="jax", devices=3)
def test_jax(rank, rank_device):
    import jax

    assert (jax.process_index(), jax.process_count(), jax.device_count()) == (rank, 2, 6)
    assert rank_device in jax.local_devices()
    assert jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.ones(3)).tolist() == [6, 6, 6]
    assert_only_loopback()


def test_unseeded_generators_differ_by_rank():
    import random

    import numpy

    draws = [None, None]
    dist.all_gather_object(draws, (torch.rand(1).item(), numpy.random.rand(), random.random()))
    assert all(ours != theirs for ours, theirs in zip(*draws, strict=True))


@pytest.mark.ranks(4)
def test_subgroups(rank):
    low, high = dist.new_group([0, 1]), dist.new_group([2, 3])
    if rank < 2:
        dist.all_reduce(torch.ones(3), group=low)
    else:
        dist.broadcast(torch.ones(5, dtype=torch.int64), 3, group=high)
        dist.barrier(high)
    dist.barrier()


def test_arguments_that_may_differ(rank):
    dist.all_to_all_single(torch.empty(2 * (rank + 1)), torch.ones(3), [rank + 1] * 2, [1, 2])
    dist.gather(torch.ones(2), [torch.empty(2), torch.empty(2)] if rank == 0 else None)
    dist.scatter(torch.empty(2), [torch.ones(2), torch.ones(2)] if rank == 0 else None)
    dist.all_gather_object([None, None], "x" * (1 + 100 * rank))
    dist.broadcast_object_list(["long text" if rank == 0 else None])
    dist.all_reduce(torch.sparse_coo_tensor([list(range(rank + 1))], [1.0] * (rank + 1), (4,)))
    (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
    dist.monitored_barrier()


def test_ddp_with_uneven_inputs(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    with model.join():
        for _ in range(1 + 2 * rank):
            model(torch.ones(2)).sum().backward()


def test_compiled_code(rank):
    def summed(tensor):
        doubled = tensor * 2
        dist.all_reduce(doubled)
        dist.barrier()
        return doubled + 1

    assert torch.compile(summed, backend="eager")(torch.ones(1)).item() == 5


@pytest.mark.ranks(check_collectives=False)
def test_the_check_can_be_turned_off(rank):
    dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]))


def test_nan_memory(nan_memory):
    assert torch.empty(5).isnan().all()
