import os

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed


class AllReduce(common_distributed.MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls) -> str:
        return "gloo"

    @classmethod
    def device_type(cls) -> str:
        return "cpu"


def all_reduce(self: AllReduce) -> None:
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == 2


for number in range(int(os.environ["TESTS"])):
    setattr(AllReduce, f"test_{number}", all_reduce)
