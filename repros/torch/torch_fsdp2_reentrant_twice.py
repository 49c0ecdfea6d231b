"""A module under `fully_shard` runs twice in a forward pass, each time in a reentrant `checkpoint`, as a
block with shared weights does. The backward pass of the first recomputation leaves the module's state at
`PRE_BACKWARD`. For the second, `FSDPState._pre_forward` therefore only unshards the parameters, and sets no
post-backward hook. The final callback then skips the module, which has had its post-backward once. That
call's gradient is not reduced for this step, and the module is left unsharded.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from distrepro.cases import Case
from distrepro_repros.torch._fsdp import Scale, batch, gradient

CASE = Case(
    id="torch-fsdp2-reentrant-twice",
    package="torch",
    title="FSDP2 loses a gradient of a block that runs twice under reentrant checkpointing",
    kind="silent",
    when="Under FSDP2 and activation checkpointing with use_reentrant=True, a block runs twice in a "
    "forward pass, as with shared weights.",
    harm="The block is trained on the gradient of only one of its calls.",
    symptom=r"AssertionError: only one of the block's 2 calls is in its gradient",
    workaround="Checkpoint with use_reentrant=False.",
    features=["fsdp2", "unusual-calls"],
    signs=["use_reentrant"],
    at_fault="torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._pre_forward",
    no_patch="It needs a change to the states of FSDP2's hooks, where a mistake would hang a job that works.",
)


class Looped(torch.nn.Module):
    def __init__(self, calls: int, reentrant: bool) -> None:
        super().__init__()
        self.first, self.block = Scale(), Scale()
        self.calls, self.reentrant = calls, reentrant

    def forward(self, x: Any) -> Any:
        x = self.first(x)
        for _ in range(self.calls):
            x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        return x.sum()


def check(rank: int, world_size: int, device: torch.device, *, calls: int, reentrant: bool) -> None:
    model, mesh = Looped(calls, reentrant), init_device_mesh(device.type, (world_size,))
    fully_shard(model.block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    weight = model.block.weight  # the sharded one, which an optimizer would hold
    model(batch(rank + 1, device)).backward()

    mean_input = (world_size + 1) / 2  # all weights are 1, so each call adds this
    got, expected = gradient(weight), calls * mean_input
    if calls > 1:
        assert got != mean_input, f"only one of the block's {calls} calls is in its gradient: {got}"
    assert got == expected, f"the block's gradient is {got}, expected {expected}"


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, calls=1, reentrant=True)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, calls=2, reentrant=True)


def workaround(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, calls=2, reentrant=False)
