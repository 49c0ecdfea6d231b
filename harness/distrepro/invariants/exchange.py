"""Passes values between the ranks of a torch or JAX process group."""

import os
import pickle
import sys
from collections.abc import Mapping
from typing import Any

_LARGE_BYTES = 2**16  # an array of this size is worth a broadcast of its own


def gather(value: Any, group: Any = None) -> dict[int, Any]:
    """Every rank's value, by its rank in the world, in the group's order."""
    if not _has_torch_group():
        return _gather_with_jax(value, group)
    import torch.distributed as distributed

    group = _process_group(group)
    pairs: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(pairs, (distributed.get_rank(), value), group)
    return dict(pairs)


def from_first_rank(value: Any, group: Any = None) -> tuple[int, Any]:
    """The group's first rank and its value. That rank gets its own object back, and arrays go uncopied."""
    if not _has_torch_group():
        is_first = "jax" in sys.modules and sys.modules["jax"].process_index() == 0
        theirs = _gather_with_jax(value if is_first else None, group)[0]
        return 0, value if is_first else theirs
    import numpy
    import torch.distributed as distributed

    group = _process_group(group)
    is_first = distributed.get_rank(group) == 0
    buffers: list[Any] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
            buffers.append(numpy.asarray(buffer.raw()))
        return not is_large

    pickled = pickle.dumps(value, 5, buffer_callback=stays_in_pickle) if is_first else b""
    buffers.append(numpy.frombuffer(bytearray(pickled), numpy.uint8))
    first, sizes = next(iter(gather([buffer.size for buffer in buffers], group).items()))
    if not is_first:
        buffers = [numpy.empty(size, numpy.uint8) for size in sizes]
    for buffer in buffers:
        _broadcast(buffer, first, group)
    return first, value if is_first else pickle.loads(buffers[-1], buffers=buffers[:-1])


def raise_differences(what: str, by_rank: Mapping[int, str | None]) -> None:
    __tracebackhide__ = True
    lines = [f"rank {rank}: {difference}" for rank, difference in by_rank.items() if difference]
    if lines:
        raise AssertionError(f"{what}: " + "\n  ".join(lines))


def _has_torch_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized())


def _process_group(group: Any) -> Any:
    import torch.distributed as distributed

    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise ValueError(f'group is a mesh of {group.ndim} dimensions: choose one, as in mesh["dp"]')
        group = group.get_group()
    # torch only warns a rank that is outside a group, and gathers nothing for it.
    if group is not None and not isinstance(group, distributed.ProcessGroup):
        raise ValueError(f"group must be a process group or a device mesh that has this rank, not {group!r}")
    return group


def _broadcast(buffer: Any, source: int, group: Any) -> None:
    import torch

    here = torch.from_numpy(buffer)
    sent = here.cuda() if torch.distributed.get_backend(group) in ("nccl", "cuda:nccl") else here
    torch.distributed.broadcast(sent, source, group)
    here.copy_(sent)


def _gather_with_jax(value: Any, group: Any) -> dict[int, Any]:
    jax = sys.modules.get("jax")
    if not jax or jax.process_count() < int(os.environ.get("WORLD_SIZE", 1)):
        raise RuntimeError("an invariant needs a torch or JAX process group: use @pytest.mark.ranks")
    if group is not None:
        raise ValueError("group is for torch: under JAX an invariant is among all the ranks")
    import numpy
    from jax.experimental.multihost_utils import process_allgather

    mine = numpy.frombuffer(pickle.dumps(value), numpy.uint8)
    longest = int(process_allgather(numpy.array(mine.size)).max())
    rows = process_allgather(numpy.pad(mine, (0, longest - mine.size))).reshape(-1, longest)
    return {rank: pickle.loads(row.tobytes()) for rank, row in enumerate(rows)}  # pickle ignores the padding
