"""Whether the ranks hold the same value."""

from typing import Any

from distrepro.invariants.exchange import from_first_rank, gather, raise_differences
from distrepro.invariants.reading import Reading
from distrepro.invariants.values import Snapshot, snapshot_difference


def assert_replicas_agree(value: Any, *, rtol: float = 0.0, atol: float = 0.0, group: Any = None) -> None:
    """All ranks hold the first one's value: a module, tensor, array, number, or lists and dicts of them."""
    __tracebackhide__ = True
    own = Reading(value)
    own.require_values("the value", group)
    first, differences = differences_from_first(own.snapshot, rtol, atol, group)
    raise_differences(f"replicas differ from rank {first}", differences)


def differences_from_first(
    own: Snapshot, rtol: float, atol: float, group: Any
) -> tuple[int, dict[int, str | None]]:
    first, theirs = from_first_rank(own, group)
    return first, gather(None if theirs is own else snapshot_difference(own, theirs, rtol, atol), group)
