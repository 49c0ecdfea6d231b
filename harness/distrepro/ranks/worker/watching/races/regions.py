"""The bytes that a tensor covers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distrepro.ranks.worker import unmocked

__builtins__ = unmocked.BUILTINS


@dataclass(frozen=True, eq=False)
class Region:
    storage: Any  # held, so that no other storage gets its identity
    start: int
    end: int
    item_size: int
    steps: tuple[tuple[int, int], ...]  # the stride and size of each dimension that adds bytes
    picked: Any = None  # where only some elements are used: a tensor of their distances from `start`

    @property
    def has_gaps(self) -> bool:
        if self.picked is not None:
            return True
        reached = self.item_size
        for stride, size in self.steps:
            if stride > reached:
                return True
            reached += stride * (size - 1)
        return False


def plain_tensors(torch: Any, value: Any) -> Iterator[Any]:
    """Those in an operator's argument that have memory. A DTensor, for one, stands for its shard."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from plain_tensors(torch, item)
    elif not isinstance(value, torch.Tensor):
        return
    elif hasattr(value, "__tensor_flatten__"):
        yield from plain_tensors(torch, [getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif (
        type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and torch._C._has_storage(value)
        and not (value.is_meta or value.is_nested)
        and value.numel()
    ):
        yield value


def storage_key(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def region_of(tensor: Any) -> Region:
    item_size = tensor.element_size()
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    steps = sorted((stride * item_size, size) for stride, size in dimensions if stride and size > 1)
    start = tensor.storage_offset() * item_size
    end = start + item_size + sum(stride * (size - 1) for stride, size in steps)
    return Region(tensor.untyped_storage(), start, end, item_size, tuple(steps))


def overlap(torch: Any, first: Region, second: Region) -> bool:
    """Of two regions in one storage, the second of which picks nothing. The columns of a matrix do not."""
    if first.end <= second.start or second.end <= first.start:
        return False
    if not (first.has_gaps or second.has_gaps):
        return True
    unit, start = math.gcd(first.item_size, second.item_size), min(first.start, second.start)

    def part(marks: Any, region: Region) -> Any:
        strides, sizes = zip(*region.steps, (unit, region.item_size // unit), strict=True)
        return marks.as_strided(sizes, [stride // unit for stride in strides], (region.start - start) // unit)

    with torch._C._DisableTorchDispatch():
        marks = torch.zeros((max(first.end, second.end) - start) // unit, dtype=torch.bool, device="cpu")
        part(marks, second).fill_(True)
        if first.picked is None:
            return bool(part(marks, first).any())
        items = marks.unfold(0, first.item_size // unit, 1)
        return bool(items[(first.picked + first.start - start) // unit].any())
