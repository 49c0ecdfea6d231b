"""Collectives that can never end, and long waits that look like them. The time limit is never reached."""

import datetime
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

pytestmark = pytest.mark.ranks(timeout=60)
LONG = 3  # seconds; longer than the supervisor waits before it looks


def test_peer_has_finished(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(1))


@pytest.mark.ranks(shared=True)
def test_uneven_batches(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(3 + rank):
        model(torch.ones(2)).sum().backward()


@pytest.mark.ranks(3)
def test_chain_of_receives(rank):
    if rank < 2:
        dist.irecv(torch.ones(1), rank + 1).wait()


def test_both_send(rank):
    dist.send(torch.ones(1), 1 - rank)
    dist.recv(torch.ones(1), 1 - rank)


@pytest.mark.ranks(3)
def test_groups_in_another_order(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    if rank == 2:
        time.sleep(3000)
    functional.all_reduce(torch.ones(1), "sum", groups[rank]).tolist()
    functional.all_reduce(torch.ones(1), "sum", groups[1 - rank]).tolist()


def test_group_made_by_one_rank(rank):
    if rank == 0:
        dist.new_group([0, 1])


def test_monitored_barrier_beside_another_call(rank):
    dist.all_reduce(torch.ones(1)) if rank else dist.monitored_barrier()


@pytest.mark.ranks(3)
def test_sound_a_member_is_late_and_an_outsider_has_finished(rank):
    time.sleep(LONG if rank == 1 else 0)
    dist.new_group([0, 1])


def test_sound_a_monitored_barrier_times_out(rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match="failed to pass"):
            dist.monitored_barrier(timeout=datetime.timedelta(seconds=LONG))


def test_sound_both_post_a_receive_and_work(rank):
    receiving = dist.irecv(torch.ones(1), 1 - rank)
    time.sleep(LONG)
    dist.send(torch.ones(1), 1 - rank)
    receiving.wait()


def test_sound_a_thread_makes_the_call(rank):
    def send_later():
        time.sleep(LONG)
        dist.send(torch.ones(1), 1 - rank)

    (thread := threading.Thread(target=send_later)).start()
    dist.recv(torch.ones(1), 1 - rank)
    thread.join()


@pytest.mark.parametrize("whose", ["group", "wait"])
def test_sound_it_expects_a_timeout(rank, whose):
    limit = datetime.timedelta(seconds=LONG + 2)
    group = dist.new_group(timeout=limit if whose == "group" else None)
    if rank == 0:
        work = dist.irecv(torch.ones(1), 1, group)
        with pytest.raises(RuntimeError, match="Timed out"):  # noqa: PT012
            if whose == "group":
                work.wait()
            else:
                work.wait(limit)


@pytest.mark.ranks(timeout=2)
def test_too_slow():
    while True:
        dist.all_reduce(torch.ones(1))
        time.sleep(0.01)
