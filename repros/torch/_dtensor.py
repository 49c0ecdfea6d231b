"""What the DTensor cases share.

The first operation on a DTensor imports `torch._dynamo`, which takes a second. So each case imports it at
its top, where that is done once for all its steps.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

from distrepro.cases import NotOffered

NO_RULE = "does not have a sharding strategy registered"
NEEDS_OTHER_PLACEMENT = (
    "requires redistribution|without redistribution|in-place operations that require placement changes"
)


def all_ranks(device: torch.device) -> DeviceMesh:
    return init_device_mesh(device.type, (torch.distributed.get_world_size(),))


def counting(device: torch.device, *shape: int) -> torch.Tensor:
    """1, 2, 3 and so on, in this shape."""
    return torch.arange(1.0, torch.Size(shape).numel() + 1, device=device).reshape(shape)


def placed(whole: torch.Tensor, placement: Placement) -> DTensor:
    return distribute_tensor(whole.detach().clone(), all_ranks(whole.device), [placement])


def replicated(tensor: torch.Tensor) -> DTensor:
    assert isinstance(tensor, DTensor), f"expected a DTensor, got {type(tensor)}"
    return tensor.redistribute(placements=[Replicate()])


def gathered(tensor: torch.Tensor | None) -> torch.Tensor:
    assert isinstance(tensor, DTensor), f"expected a DTensor, got {type(tensor)}"
    return tensor.full_tensor().detach()


def same(got: torch.Tensor, other: torch.Tensor) -> bool:
    if (got.shape, got.dtype) != (other.shape, other.dtype):
        return False
    return bool(torch.allclose(got, other) if got.is_floating_point() else torch.equal(got, other))


def assert_right(got: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, fault: str) -> None:
    """Names the fault only for the `wrong` value, which is the one that the bug gives."""
    values = f"got {got.tolist()}, expected {expected.tolist()}"
    assert not same(got, wrong), f"{fault}: {values}"
    assert same(got, expected), values


@contextmanager
def if_offered(refusal: str = NO_RULE) -> Iterator[None]:
    """For a control: a release that refuses it in these words does not offer the operation."""
    try:
        yield
    except RuntimeError as error:
        if not re.search(refusal, str(error)):
            raise
        raise NotOffered(str(error)) from error


@contextmanager
def unless_refused(refusal: str = NEEDS_OTHER_PLACEMENT) -> Iterator[None]:
    """For a trigger: a release that refuses it in these words gives no wrong result, and so passes."""
    try:
        yield
    except RuntimeError as error:
        if not re.search(refusal, str(error)):
            raise
