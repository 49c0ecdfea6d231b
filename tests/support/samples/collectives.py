"""Transfers, new worlds and exceptions, as the check of collectives meets them."""

import contextlib

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("fault", ["dtype", "size", "any-sender"])
def test_transfer(fault, rank):
    room = torch.empty(3) if fault == "size" else torch.empty(2, dtype=torch.int32)
    if rank:
        dist.recv(room, None if fault == "any-sender" else 0)
    else:
        dist.send(torch.ones(2), 1)


def test_sound_transfers(rank):
    tensors = [torch.ones(2, 3), torch.ones(4, dtype=torch.int64)]
    if rank:
        works = [dist.irecv(tensors[1], 0, tag=1), dist.irecv(tensors[0].view(6), 0, tag=0)]
    else:
        works = [dist.isend(tensor, 1, tag=tag) for tag, tensor in enumerate(tensors)]
    ours, theirs = torch.ones(1 + rank), torch.ones(2 - rank)
    swap = [dist.P2POp(dist.isend, ours, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    for work in [*works, *dist.batch_isend_irecv(swap)]:
        work.wait()


@pytest.mark.ranks(3)
def test_sound_receives_from_anyone(rank):
    if rank:
        dist.send(torch.ones(1), 0)
    else:
        dist.recv(torch.empty(1))
        dist.recv(torch.empty(1))
    dist.barrier()
    if rank < 2:
        (dist.send if rank else dist.recv)(torch.ones(5), 1 - rank)


def start_again(store, rank, size):
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["sound", "faulty"])
def test_renumbered(kind, rank, shared_tmp_path):
    start_again(shared_tmp_path / "store", [0, 2, 1][rank], 3)
    dist.broadcast(torch.ones(1), 1)
    dist.all_reduce(torch.ones(1, dtype=torch.int32 if (kind, rank) == ("faulty", 2) else torch.float32))


@pytest.mark.ranks(3)
def test_sound_parts_of_a_renumbered_world(rank, shared_tmp_path):
    start_again(shared_tmp_path / "store", [0, 2, 1][rank], 3)
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        dist.all_reduce(torch.ones(1), group=pair)


@pytest.mark.ranks(4)
def test_sound_two_smaller_worlds(rank, shared_tmp_path):
    start_again(shared_tmp_path / str(rank // 2), rank % 2, 2)
    dist.all_reduce(torch.ones(1 + rank // 2))


def handled(call):
    try:
        raise KeyError("lost")
    except KeyError:
        call()


def handled_after_finally(call):
    try:
        try:
            raise KeyError("lost")
        finally:
            call()
    except KeyError:
        pass


def raised_again(call):
    try:
        raise KeyError("lost")
    except KeyError:
        call()
        raise


def leaving_a_with(call):
    with contextlib.ExitStack() as stack:
        stack.callback(call)
        raise KeyError("lost")


@pytest.mark.parametrize("how", [handled, handled_after_finally, raised_again, leaving_a_with])
def test_during_an_exception(how, rank):
    if rank:
        how(dist.barrier)
    else:
        dist.all_reduce(torch.ones(1))
