"""Which of its arguments an operator reads or writes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.watching import c10d

__builtins__ = unmocked.BUILTINS

Touch = tuple[Any, bool]  # an argument, and whether it is written

# Their schemas do not show that they use no value.
_WITHOUT_VALUES = frozenset(
    {
        *("size", "stride", "numel", "dim", "storage_offset", "record_stream"),
        *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_has_compatible_shallow_copy_type"),
        *("is_same_size", "is_pinned", "is_set_to", "is_contiguous", "is_non_overlapping_and_dense"),
        *("_has_same_storage_numel", "_debug_has_internal_overlap", "_new_zeros_with_same_feature_meta"),
    }
)


def touched_by(operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Iterator[Touch]:
    for position, name, writes in _parameters(operator):
        yield arguments[position] if position < len(arguments) else keywords.get(name), writes


@functools.cache
def _parameters(operator: Any) -> list[tuple[int, str, bool]]:
    name = operator._schema.name.partition("::")[2]
    takes_only_a_shape = (
        name.endswith("_like") or name.startswith(("new_", "sym_")) or name in _WITHOUT_VALUES
    )
    is_in_place_view = any(tag.name == "inplace_view" for tag in operator.tags)
    needs_no_values = operator.namespace == "prim" or (operator.namespace == "aten" and takes_only_a_shape)
    if needs_no_values or is_in_place_view:
        return []
    return [
        (position, each.name, each.alias_info is not None)
        for position, each in enumerate(operator._schema.arguments)
        if each.alias_info is None or each.alias_info.is_write  # the others only give a view
    ]


def touched_by_collective(name: str, given: Mapping[str, Any], rank_in_group: int) -> Iterator[Touch]:
    operator, is_root = c10d.OPERATORS[name], given.get("root_rank") == rank_in_group
    only_sends = is_root if name == "broadcast_" else name == "reduce_" and not is_root
    if operator.output:
        yield given[operator.output], not only_sends
    if operator.input:
        yield given[operator.input], False
