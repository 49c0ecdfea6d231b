"""The suite that torch's wheel carries. It is configured by BACKEND and WORLD_SIZE."""

from torch.testing._internal.distributed import distributed_test


class TestGloo(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()
