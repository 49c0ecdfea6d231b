"""Whether the ranks share out the data."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from distrepro.invariants.exchange import gather
from distrepro.invariants.values import listed, short, snapshot


def assert_each_sample_once(seen: Iterable[Any], expected: Iterable[Any], *, group: Any = None) -> None:
    """Together the ranks saw each of `expected` once. `seen` is this rank's share."""
    __tracebackhide__ = True
    shares = gather(_as_lists(seen), group)
    found = Counter(_hashable(sample) for share in shares.values() for sample in share)
    wanted = Counter(map(_hashable, _as_lists(expected)))
    if not (found or wanted):
        raise ValueError(
            "no sample is expected and none was seen, which shows nothing: give the ranks some data"
        )
    if found == wanted:
        return
    faults = {
        "missing": list(wanted - found),
        "repeated": [sample for sample in found - wanted if sample in wanted],
        "unexpected": [sample for sample in found if sample not in wanted],
    }
    summary = ", ".join(f"{fault} {short(samples)}" for fault, samples in faults.items() if samples)
    lines = [f"  rank {rank} saw {short(share)}" for rank, share in shares.items()]
    raise AssertionError("\n".join([f"samples are not seen exactly once: {summary}", *lines]))


def _as_lists(samples: Iterable[Any]) -> list[Any]:
    return [listed(snapshot(sample).value) for sample in samples]


def _hashable(sample: Any) -> Any:
    if isinstance(sample, dict):
        return tuple((key, _hashable(item)) for key, item in sorted(sample.items()))
    return tuple(map(_hashable, sample)) if isinstance(sample, list) else sample
