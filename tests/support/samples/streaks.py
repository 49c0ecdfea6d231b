"""Shared tests in a row, with one that goes wrong amid each six. Every start is logged in `started.log`."""

import ctypes
import logging
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, shared=True)


def note(text):
    with open("started.log", "a") as log:
        print(text, file=log)


@pytest.fixture(scope="module", autouse=True)
def kept(rank):
    yield
    note(f"torn-down {rank} {os.getpid()}")


def segfault(rank):
    if rank:
        ctypes.string_at(0)


def assertion(rank):
    assert rank == 0


def hang(rank):
    time.sleep(60 * rank)


def mismatch(rank):
    dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank else torch.float32))


def lone_skip(rank):
    if rank:
        pytest.skip("only here")


def lone_call(rank):
    if rank:
        dist.all_reduce(torch.ones(1), async_op=True)


def skip(rank):
    pytest.skip("everywhere")


def xfail(rank):
    pytest.xfail("known")


def no_group(rank):
    dist.barrier()
    dist.destroy_process_group()


def part_of_the_ranks(rank):
    group = dist.new_group([0])
    if rank == 0:
        dist.all_reduce(torch.ones(1), group=group)


def flood(rank):
    print("x" * 200_000)
    for _ in range(500):
        dist.all_reduce(torch.ones(1))


ODD_ONES = [
    *(segfault, assertion, hang, mismatch, lone_skip, lone_call),
    *(skip, xfail, no_group, part_of_the_ranks, flood),
]


@pytest.mark.parametrize(
    ("name", "action"),
    [
        pytest.param(name, action, id=name, marks=[pytest.mark.ranks(timeout=2)] if action is hang else [])
        for odd in ODD_ONES
        for place in range(6)
        for name, action in [(odd.__name__, odd) if place == 4 else (f"{odd.__name__}-{place}", None)]
    ],
)
def test(name, action, rank):
    note(f"{name} {rank} {os.getpid()}")
    print(f"out of {name}", end="")
    print(f"err of {name}", file=sys.stderr)
    logging.getLogger("torch.distributed").warning("log of %s", name)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2
    if action:
        action(rank)
