import os

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed


class AllReduce(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()


def all_reduce(self: AllReduce) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == 2
    dist.destroy_process_group()


for number in range(int(os.environ["TESTS"])):
    setattr(AllReduce, f"test_{number}", all_reduce)
