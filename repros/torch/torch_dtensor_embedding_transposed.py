"""In a table that is sharded by rows, each rank looks up its first row for every token that it does not hold,
and keeps a mask of those places to zero before the ranks' parts are added. The mask lives in the result's
placement, which `transpose` keeps as it is. `MaskBuffer.apply_mask` then zeroes the places that the tokens
had before. That raises IndexError if the two dimensions differ in size, and is silent if they do not.
"""

import torch
import torch._dynamo
from torch.distributed.tensor import Replicate, Shard

from distrepro.cases import Case
from distrepro_repros.torch._dtensor import assert_right, counting, gathered, placed, replicated

CASE = Case(
    id="torch-dtensor-embedding-transposed",
    package="torch",
    title="A lookup in a DTensor table sharded by rows is wrong once transposed",
    kind="silent",
    when="The embeddings from a table sharded by rows have two equally long token dimensions transposed.",
    harm="Some tokens get the embedding of another token.",
    symptom=r"AssertionError: some tokens got the first row of another shard",
    workaround="Redistribute the embeddings to Replicate before you transpose them.",
    found_by="dtensor",
    features=["dtensor", "tensor-parallel", "unusual-calls"],
    signs=["RowwiseParallel"],
    at_fault="torch.distributed.tensor._ops._mask_buffer:MaskBuffer.apply_mask",
)


def check_lookup(world_size: int, device: torch.device, dim: int, replicate: bool = False) -> None:
    table = counting(device, 2 * world_size, world_size)
    tokens = torch.tensor([[0, 1], [2, 3]], device=device)  # the first rank's rows, and the second's
    vectors = torch.nn.functional.embedding(placed(tokens, Replicate()), placed(table, Shard(dim)))
    got = gathered((replicated(vectors) if replicate else vectors).transpose(0, 1))
    misread = torch.tensor([[0, 0], [2, 3]], device=device)
    assert_right(got, table[tokens.T], table[misread], "some tokens got the first row of another shard")


def control(world_size: int, rank_device: torch.device) -> None:
    check_lookup(world_size, rank_device, dim=1)


def trigger(world_size: int, rank_device: torch.device) -> None:
    check_lookup(world_size, rank_device, dim=0)


def workaround(world_size: int, rank_device: torch.device) -> None:
    check_lookup(world_size, rank_device, dim=0, replicate=True)
