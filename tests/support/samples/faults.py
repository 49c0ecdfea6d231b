"""Every fault, each followed by a sound test. FRAMEWORK and SHARED choose the kind of ranks."""

import ctypes
import os
import signal
import sys
import time

import pytest

FRAMEWORK = os.environ.get("FRAMEWORK", "torch")
pytestmark = pytest.mark.ranks(framework=FRAMEWORK, shared="SHARED" in os.environ, timeout=300)

if FRAMEWORK == "torch":
    import torch
    import torch.distributed as dist

    def total(number):
        tensor = torch.tensor([float(number)])
        dist.all_reduce(tensor)
        return tensor.item()
else:
    import numpy
    from jax.experimental.multihost_utils import process_allgather

    def total(number):
        return process_allgather(numpy.array(number)).sum()


def asserts(rank):
    assert [rank, "same"] == [0, "same"]
    total(1)


def dies(how, when):
    def fault(rank):
        if when == "after":
            total(1)
        if rank == 1:
            print("my last words")
            how()
        if when == "before":
            total(1)

    return fault


def withdraws(how, then):
    def fault(rank):
        if rank == 1:
            how("not today")
        then(1)

    return fault


def sleeps(rank):
    if rank == 1:
        time.sleep(1000)
    total(1)


def holds_the_gil(rank):
    if rank == 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            ctypes.PyDLL(None).pause()
    total(1)


def floods(rank):
    if rank == 1:
        for _ in range(1024):
            os.write(1, b"x" * (2**20 - 1) + b"\n")
        print("the very end")
        raise RuntimeError("after a gigabyte")


def kills_the_zygote(rank):
    if rank == 1:
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(1000)


DEATHS = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(0),
}
FAULTS = {
    "asserts": asserts,
    "sys-exit": lambda rank: sys.exit(0) if rank else total(1),
    **{f"{name}-{when}": dies(how, when) for name, how in DEATHS.items() for when in ("before", "after")},
    "skips-alone": withdraws(pytest.skip, bool),
    "xfails-alone": withdraws(pytest.xfail, bool),
    "all-skip": lambda rank: pytest.skip("not today"),
    "floods": floods,
    "kills-the-zygote": kills_the_zygote,
}
HANGS = {"sleeps": sleeps, "holds-the-gil": holds_the_gil}
if FRAMEWORK == "torch":
    FAULTS |= {
        "skips-and-strands": withdraws(pytest.skip, total),
        "other-collective": lambda rank: dist.barrier() if rank else total(1),
        "other-dtype": lambda rank: dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank])),
        "other-shape": lambda rank: dist.all_reduce(torch.ones(2 + 98 * rank)),
        "other-reduction": lambda rank: dist.all_reduce(
            torch.ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]
        ),
        "one-more-call": lambda rank: rank and dist.all_reduce(torch.ones(2), async_op=True),
    }
else:
    HANGS["skips-and-strands"] = withdraws(pytest.skip, total)


def steps():
    for name in [*FAULTS, *HANGS]:
        limit = pytest.mark.ranks(timeout=1 if FRAMEWORK == "torch" else 3) if name in HANGS else ()
        yield pytest.param(name, id=name, marks=limit)
        yield pytest.param(None, id=f"after-{name}")


@pytest.mark.parametrize("name", list(steps()))
def test(name, rank):
    if name:
        (FAULTS | HANGS)[name](rank)
    else:
        assert total(rank + 1) == 3
