"""What each harness promises its tests. It needs deepspeed_harness.py beside it."""

import atexit
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from deepspeed_harness import DistributedFixture, DistributedTest
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.multiprocessing import start_processes
from torch.testing._internal.common_distributed import (
    TEST_SKIPS,
    MultiProcContinuousTest,
    MultiProcessTestCase,
    MultiThreadedTestCase,
    skip_if_lt_x_gpu,
)
from torch.testing._internal.common_fsdp import FSDPTest
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

READ_AT_IMPORT = os.environ.get("FLAVOUR")
DRAWN_AT_IMPORT = random.SystemRandom().random()


class TestProcessPerTest(MultiProcessTestCase):
    world_size = 3

    def setUp(self):
        super().setUp()
        function = getattr(self, self._testMethodName).__wrapped__
        if self._testMethodName.startswith("test_expected_code"):
            self.special_return_code_checks = {function: 7}
        if self._testMethodName == "test_any_code":
            self.skip_return_code_checks = [function]
        self._spawn_processes()

    @classmethod
    def _run(cls, *arguments, **keywords):
        cls.has_own_run = True
        super()._run(*arguments, **keywords)

    def test_attributes(self):
        assert self.has_own_run
        assert "RANK" not in os.environ
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=3)
        ranks = [None] * 3
        dist.all_gather_object(ranks, self.rank)
        assert ranks == [0, 1, 2]

    @skip_if_lt_x_gpu(2)
    def test_skip_by_decorator(self):
        raise AssertionError

    def test_skip_by_exit_code(self):
        sys.exit(TEST_SKIPS["no_cuda"].exit_code)

    def test_skip_hides_a_failure(self):
        assert self.rank != 2
        time.sleep(0.2)
        self.skipTest("not today")

    def test_expected_code(self):
        sys.exit(7)

    def test_expected_code_missing(self):
        pass

    def test_any_code(self):
        if self.rank == 1:
            os.abort()

    def test_unexpected_code(self):
        sys.exit(7 if self.rank == 2 else 0)


class TestDTensor(DTensorTestBase):
    world_size = 2

    @with_comms
    def test(self):
        whole = torch.arange(4.0)
        sharded = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])
        assert torch.equal(sharded.full_tensor(), whole)


class TestFsdp(FSDPTest):
    world_size = 2

    @classmethod
    def _run(cls, *arguments, **keywords):
        torch.accelerator.device_count = lambda: 2  # it skips without GPUs, though it can use gloo
        super()._run(*arguments, **keywords)

    def test(self):
        layer = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        assert layer.weight.to_local().shape == (2, 4)


class TestContinuous(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def test_1_keeps_something(self):
        type(self).kept = self.rank

    def test_2_skips(self):
        sys.exit(TEST_SKIPS["no_cuda"].exit_code)

    def test_3_has_it_still(self):
        assert self.kept == dist.get_rank()

    def test_4_fails(self):
        assert self.rank == 0

    def test_5_comes_after_a_failure(self):
        pass


class Saving(DistributedFixture):
    world_size = 3

    def run(self, tmpdir):
        (tmpdir / f"saved{dist.get_rank()}").write("")


saving = Saving.fixture()


class TestPool(DistributedTest):
    world_size = (1, 3)

    def test_sizes(self):
        with Path(__file__).with_name("sizes").open("a") as file:
            print(dist.get_world_size(), file=file)

    @pytest.mark.world_size(2)
    def test_marker_and_fixture(self, saving, tmpdir):
        assert (dist.get_world_size(), len(tmpdir.listdir("saved*"))) == (2, 3)

    def test_skip(self):
        pytest.skip("not today")

    @pytest.mark.xfail(raises=KeyError, strict=True)
    def test_exception_type(self):
        raise KeyError(1)

    def test_exit_before_the_end(self):
        os._exit(0)


def report(rank, answers, tensors, lock):
    with lock:
        for tensor in tensors:
            tensor += 1
    answers.put((rank, READ_AT_IMPORT, os.environ.get("FLAVOUR"), os.getcwd(), DRAWN_AT_IMPORT))
    print(f"said by {rank}")


@pytest.mark.parametrize("flavour", ["sweet", "sour", None])
def test_spawn_environment_and_arguments(flavour, monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(tmp_path)
    if flavour:
        monkeypatch.setenv("FLAVOUR", flavour)
    context = mp.get_context("spawn")
    answers, tensors = context.SimpleQueue(), [torch.zeros(1) for _ in range(40)]
    assert mp.spawn(report, (answers, tensors, context.Lock()), nprocs=2) is None
    first, second = sorted([answers.get(), answers.get()])
    assert [first[:4], second[:4]] == [(rank, flavour, flavour, str(tmp_path)) for rank in (0, 1)]
    assert first[4] != second[4]
    assert [tensor.item() for tensor in tensors] == [2] * 40
    assert "said by 1" in capfd.readouterr().out


def echo(rank, connection):
    print("x" * 200_000)  # more than a pipe holds
    connection.send((os.getpid(), connection.recv()))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawn_without_joining(method):
    pipes = [multiprocessing.Pipe() for _ in range(2)]
    contexts = [start_processes(echo, (theirs,), join=False, start_method=method) for _, theirs in pipes]
    assert contexts[0].join(0.1) is False
    for context, (ours, _) in zip(contexts, pipes, strict=True):
        ours.send("hello")
        assert ours.recv() == (context.pids()[0], "hello")
        assert context.join() is True


def end(rank, how, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    if rank == 0:
        dist.barrier()
    elif how == "raise":
        raise ValueError("on purpose")
    elif how == "exit":
        sys.exit(5)
    else:
        os.kill(os.getpid(), signal.SIGKILL)


def test_spawn_raised(tmp_path):
    with pytest.raises(mp.ProcessRaisedException, match=r"ValueError: on purpose\n$") as caught:
        mp.spawn(end, ("raise", tmp_path / "store"), nprocs=2)
    assert caught.value.error_index == 1


@pytest.mark.parametrize(("how", "code"), [("exit", 5), ("kill", -9)])
def test_spawn_exited(how, code, tmp_path):
    with pytest.raises(mp.ProcessExitedException) as caught:
        mp.spawn(end, (how, tmp_path / "store"), nprocs=2)
    assert (caught.value.error_index, caught.value.exit_code) == (1, code)


def die_at_exit(rank):
    atexit.register(os._exit, 3)


def test_spawn_exit_handler():
    with pytest.raises(mp.ProcessExitedException, match="exit code 3"):
        mp.spawn(die_at_exit)


def test_spawn_unpicklable():
    with pytest.raises(Exception, match="local object"):
        mp.spawn(lambda rank: None)


def sleep(rank):
    time.sleep(600)


@pytest.mark.timeout(3)
def test_spawn_under_pytest_timeout():
    mp.spawn(sleep)


# A launch after this one needs new zygotes, for which the test above has no time.
def test_spawn_left_running():
    Path(__file__).with_name("left").write_text(str(mp.spawn(sleep, join=False).pids()[0]))


def test_own_way_fork():
    assert start_processes(lambda rank: None, start_method="fork") is None


def test_own_way_command():
    subprocess.run([sys.executable, "-m", "torch.distributed.run", "--help"], check=True, capture_output=True)


class TestOwnWayThreads(MultiThreadedTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def test(self):
        assert dist.get_world_size() == 2


@pytest.mark.ranks(2)
def test_marked(world_size):
    assert dist.get_world_size() == world_size


def test_ordinary():
    assert not dist.is_initialized()
