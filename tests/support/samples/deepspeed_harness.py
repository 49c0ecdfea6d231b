"""A small harness with the names and the calling order of DeepSpeed's, which its wheel does not carry.

It is also the pytest plugin that DeepSpeed's conftest.py is.
"""

import inspect
import multiprocessing
import os
import time

import pytest
import torch.distributed as dist


def get_master_port():
    return "0"


class DistributedExec:
    world_size = 2
    reuse_dist_env = False
    non_daemonic_procs = False
    exec_timeout = 600

    def start(self, request, function, sizes):
        self.function = function.__name__
        self.keywords = {
            name: request.getfixturevalue(name) for name in inspect.signature(function).parameters
        }
        self._launch_with_file_store(request, sizes)

    def _launch_with_file_store(self, request, sizes):
        for size in [sizes] if isinstance(sizes, int) else sizes:
            store = request.getfixturevalue("tmpdir") / f"store-{time.monotonic_ns()}"
            self._launch_procs(size, f"file://{store}")
            time.sleep(0.5)

    def _launch_procs(self, size, address):
        (self._launch_non_daemonic_procs if self.non_daemonic_procs else self._launch_daemonic_procs)(
            size, address
        )

    def _launch_daemonic_procs(self, size, address):
        with multiprocessing.get_context("forkserver").Pool(size) as pool:
            reasons = pool.starmap(self._dist_run, [(rank, size, "0", address) for rank in range(size)])
        if any(reasons):
            pytest.skip(reasons[0])

    def _launch_non_daemonic_procs(self, size, address):
        pytest.fail("these run only when they are adopted")

    def _dist_run(self, rank, size, port, address, skips=None):
        os.environ["LOCAL_RANK"] = str(rank)
        dist.init_process_group("gloo", address, rank=rank, world_size=size)
        try:
            getattr(self, self.function)(**self.keywords)
        except pytest.skip.Exception as skip:
            return skips.put(skip.msg) if skips else skip.msg
        return ""

    def _dist_destroy(self):
        dist.barrier()
        dist.destroy_process_group()


class DistributedTest(DistributedExec):
    is_dist_test = True


class DistributedFixture(DistributedExec):
    @classmethod
    def fixture(cls):
        def start(request):
            instance = cls()
            instance.start(request, instance.run, cls.world_size)

        start.is_dist_fixture = True
        return pytest.fixture(start)


def pytest_configure(config):
    config.addinivalue_line("markers", "world_size")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    if getattr(item.cls, "is_dist_test", False):
        test, marker = item.cls(), item.get_closest_marker("world_size")
        item.runtest = lambda: None
        test.start(
            item._request, getattr(test, item.originalname), marker.args[0] if marker else test.world_size
        )
