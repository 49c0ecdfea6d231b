"""Which elements of its first argument an indexing operator uses."""

from collections.abc import Callable, Sequence
from typing import Any

from distrepro.ranks.worker import unmocked

__builtins__ = unmocked.BUILTINS


def _by_indices(torch: Any, marks: Any, indices: Any, *_: Any) -> None:
    torch.ops.aten.index_put_(marks, indices, marks.new_ones(()))


def _by_slices(torch: Any, marks: Any, dimension: int, index: Any, *_: Any) -> None:
    marks.index_fill_(dimension, index.flatten().long(), True)


def _by_rows(torch: Any, marks: Any, index: Any, *_: Any) -> None:
    _by_slices(torch, marks, 0, index)


def _along(torch: Any, marks: Any, dimension: int, index: Any, *_: Any) -> None:
    marks.scatter_(dimension, index.long(), True)


def _as_if_flat(torch: Any, marks: Any, index: Any, *_: Any) -> None:
    marks.view(-1)[index] = True


def _by_mask(torch: Any, marks: Any, mask: Any, *_: Any) -> None:
    both = torch.broadcast_tensors(marks, mask)[1]
    marks.copy_(both.sum_to_size(marks.shape))


# The writers are all in place: one that is not copies the whole argument.
MARKERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("index", "_unsafe_index", "index_put_", "_index_put_impl_"), _by_indices),
    **dict.fromkeys(
        ("index_select", "index_copy_", "index_add_", "index_fill_", "index_reduce_"), _by_slices
    ),
    **dict.fromkeys(("embedding", "embedding_renorm_"), _by_rows),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _by_rows),
    **dict.fromkeys(("gather", "scatter_", "scatter_add_", "scatter_reduce_"), _along),
    **dict.fromkeys(("take", "put_"), _as_if_flat),
    **dict.fromkeys(("masked_select", "masked_fill_", "masked_scatter_"), _by_mask),
}


def picked_offsets(torch: Any, name: str, arguments: Sequence[Any]) -> Any:
    """How many bytes after the tensor's first element each picked one lies. None stands for all of them."""
    tensor, *others = arguments
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        marks = torch.zeros(tensor.shape, dtype=torch.bool, device=tensor.device)
        try:
            MARKERS[name](torch, marks, *others)
        except (IndexError, RuntimeError):  # bad indices, of which the operator itself will tell
            return None
        strides = torch.tensor(tensor.stride(), dtype=torch.int64, device="cpu")
        return (marks.nonzero().cpu() * strides).sum(1) * tensor.element_size()
