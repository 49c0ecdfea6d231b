import os

import pytest
import torch
import torch.distributed as dist


@pytest.mark.ranks(int(os.environ.get("RANKS", 2)), shared="SHARED" in os.environ)
@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_all_reduce(number: int) -> None:
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == dist.get_world_size()
