"""The same faults under each harness that --ranks-adopt knows. It needs deepspeed_harness.py beside it."""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from deepspeed_harness import DistributedTest
from torch.testing._internal.common_distributed import MultiProcContinuousTest, MultiProcessTestCase

PIDS = Path(__file__).parent / "pids"


def total(number):
    tensor = torch.tensor([float(number)])
    dist.all_reduce(tensor)
    return tensor.item()


def passes(rank):
    assert total(rank + 1) == 3


def asserts(rank):
    assert rank == 0, "only the first"
    total(1)


def segfaults_late(rank):
    total(1)
    if rank == 1:
        time.sleep(0.7)
        ctypes.string_at(0)


def hangs(rank):
    if rank == 1:
        time.sleep(600)
    total(1)


def mismatches(rank):
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32))


def mismatches_and_asserts(rank):
    mismatches(rank)
    assert rank == 0


def races(rank):
    tensor = torch.ones(2)
    work = dist.all_reduce(tensor, async_op=True)
    time.sleep(0.2)
    tensor.add_(1)
    work.wait()


def run(name, rank, store=None):
    with PIDS.open("a") as file:
        print(os.getpid(), file=file)
    if store:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    globals()[name](rank)


class ProcessPerTest(MultiProcessTestCase):
    __test__ = False
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test(self):
        run(self.body, self.rank, self.file_name)


class Continuous(MultiProcContinuousTest):
    __test__ = False
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def test(self):
        run(self.body, self.rank)


class Pool(DistributedTest):
    __test__ = False

    def test(self):
        run(self.body, dist.get_rank())


class Processes(Pool):
    non_daemonic_procs = True


def spawned(rank, name, store):
    run(name, rank, store)


class Spawn:
    __test__ = False

    def test(self, tmp_path):
        mp.spawn(spawned, (self.body, tmp_path / "store"), nprocs=2)


BODIES = (asserts, segfaults_late, hangs, mismatches, mismatches_and_asserts, races, passes)
for harness in (ProcessPerTest, Continuous, Pool, Processes, Spawn):
    for body in BODIES:
        name = f"Test{harness.__name__}_{body.__name__}"
        members = {"body": body.__name__, "__test__": True, "__module__": __name__}
        setattr(sys.modules[__name__], name, type(name, (harness,), members))
del harness
