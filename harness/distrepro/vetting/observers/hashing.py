"""Turns tensors and samples into integers that ranks can be compared by."""

import contextlib
import ctypes
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from distrepro.vetting.notes import OBSERVER_FAILED

_SAMPLE_SIZE = 4096
_MOST_ROWS = 256
_DEEPEST = 6
_MAIN_INPUTS = ("input_ids", "pixel_values", "input_values", "input_features")


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For an observer's own arithmetic, which no mode or graph should see."""
    try:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            yield
    except Exception as error:
        error.add_note(OBSERVER_FAILED)  # the traceback will show only the script's frames
        raise


def hash_of(value: object) -> int:
    digest = hashlib.sha1(usedforsecurity=False)
    for leaf in leaves(value):
        digest.update(_bytes_of(leaf))
    return int.from_bytes(digest.digest()[:6])


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    is_leaf = isinstance(value, torch.Tensor | str | bytes | torch.nn.Module) or hasattr(value, "tobytes")
    if is_leaf or depth > _DEEPEST:
        yield value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=lambda key: key not in _MAIN_INPUTS):
            yield from leaves(value[key], depth + 1)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from leaves(part, depth + 1)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from leaves(vars(value), depth + 1)
    else:
        yield value


def tensors_in(value: object) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def row_hashes(batch: object) -> list[int]:
    """Of its first tensor, since training and evaluation may differ in the others. Else of its items."""
    main = next((each for each in map(dense, tensors_in(batch)) if each.dim()), None)
    if main is None:
        rows = next(iter(batch.values()), ()) if isinstance(batch, Mapping) else batch
        return [*map(hash_of, rows[:_MOST_ROWS])] if isinstance(rows, Sequence) else [hash_of(rows)]
    return [hash_of(row) for row in main[:_MOST_ROWS]]


def dense(tensor: Any) -> Any:
    """The plain values that this rank holds."""
    tensor = getattr(tensor, "ds_tensor", tensor)
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    if tensor.is_meta:
        return torch.empty(0)
    if tensor.is_nested:
        return tensor.values()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def sample(tensor: Any) -> Any:
    """Some elements from all over it. An odd stride keeps them from lying in one column."""
    flat = dense(tensor).reshape(-1)
    return flat[:: flat.numel() // _SAMPLE_SIZE | 1].double()


def is_shard(parameter: Any) -> bool:
    if placements := getattr(parameter, "placements", None):
        return not all(each.is_replicate() for each in placements)
    return any(hasattr(parameter, mark) for mark in ("ds_id", "_fsdp_flattened", "_is_flat_param"))


def _bytes_of(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        values = dense(leaf).contiguous()
        return ctypes.string_at(values.data_ptr(), values.nbytes) if values.numel() else b""
    if hasattr(leaf, "tobytes"):
        return bytes(leaf.tobytes())
    return ascii(leaf if isinstance(leaf, str | bytes | int | float) else type(leaf)).encode()
