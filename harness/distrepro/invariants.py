"""Checks that every rank calls together. A failure is raised on all ranks and shows each rank's part."""

from __future__ import annotations

import copy
import math
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from distrepro.ranks.worker.current_task import next_restart

__all__ = [
    "assert_each_sample_once",
    "assert_replicas_agree",
    "assert_resume_matches",
    "assert_step_matches_reference",
    "nan_filled_memory",
]


def assert_each_sample_once(seen: Iterable[Any], expected: Iterable[Any]) -> None:
    """Together the ranks saw each of `expected` once. `seen` is this rank's share."""
    __tracebackhide__ = True
    shares = _gather([_plain(sample) for sample in seen])
    found = Counter(_hashable(sample) for share in shares for sample in share)
    wanted = Counter(_hashable(_plain(sample)) for sample in expected)
    if found == wanted:
        return
    faults = {
        "missing": list(wanted - found),
        "repeated": [sample for sample in found - wanted if sample in wanted],
        "unexpected": [sample for sample in found if sample not in wanted],
    }
    summary = ", ".join(f"{fault} {_short(samples)}" for fault, samples in faults.items() if samples)
    lines = [f"  rank {rank} saw {_short(share)}" for rank, share in enumerate(shares)]
    raise AssertionError("\n".join([f"samples are not seen exactly once: {summary}", *lines]))


def assert_replicas_agree(value: Any, *, rtol: float = 0.0, atol: float = 0.0) -> None:
    """Every rank holds rank 0's value: a module, tensor, array, number, or lists and dicts of them."""
    __tracebackhide__ = True
    first, *others = _gather(_plain(value))
    found = [None, *(_difference(other, first, rtol, atol) for other in others)]
    _raise_differences("replicas differ from rank 0", found)


def assert_step_matches_reference(
    model: Any,
    batches: Sequence[Any],
    loss: Callable[[Any, Any], Any],
    step: Callable[[Any, Any], Mapping[str, Any] | None],
    *,
    accumulate: Literal["mean", "sum"] = "mean",
    rtol: float = 1e-5,
    atol: float = 1e-6,
) -> None:
    """One distributed step gives the weights that one process gets from all ranks' data.

    `batches` are this rank's micro-batches and `loss(model, batch)` their loss. `step(model, optimizer)`
    trains on them, with the plain SGD it is given; it returns the full weights by name if it shards them.
    The reference averages over ranks, and over micro-batches unless `accumulate` is "sum".
    """
    __tracebackhide__ = True
    import torch

    if accumulate not in ("mean", "sum"):
        raise ValueError(f'accumulate must be "mean" or "sum", not {accumulate!r}')
    all_batches = _gather(list(batches))
    reference = copy.deepcopy(model)
    reference.load_state_dict(_gather(model.state_dict())[0])
    gradients = []
    for share in all_batches:
        reference.zero_grad()
        for batch in share:
            share_of_step = 1 / len(share) if accumulate == "mean" else 1
            (loss(reference, _to_device_of(reference, batch)) * share_of_step).backward()
        gradients.append(
            {
                name: torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()
                for name, weight in reference.named_parameters()
            }
        )
    if len(gradients) > 1 and all(_plain(other) == _plain(gradients[0]) for other in gradients[1:]):
        raise ValueError("all ranks have the same gradient, which hides bugs: give each rank different data")
    expected = {
        name: weight.detach() - sum(by_name[name] for by_name in gradients) / len(gradients)
        for name, weight in reference.named_parameters()
    }
    weights = step(model, torch.optim.SGD(model.parameters(), lr=1.0)) or dict(model.named_parameters())
    difference = _difference(_plain(weights), _plain(expected), rtol, atol)
    _raise_differences("the step differs from the single-process reference", _gather(difference))


def assert_resume_matches(
    uninterrupted: Callable[[Path], Any],
    resumed: Callable[[Path], Any],
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """A run resumed in new processes goes on as the run that saved the checkpoint did.

    `uninterrupted(folder)` saves a checkpoint on its way and returns what came after it. Then all ranks
    are killed, and the test starts again on new ones, where `resumed(folder)` must return the same.
    """
    __tracebackhide__ = True
    restart = next_restart()
    checkpoint = restart.folder / "checkpoint"
    record = restart.folder / f"expected-{restart.rank}.pickle"
    if restart.stage == "before":
        checkpoint.mkdir(parents=True, exist_ok=True)
        expected = _plain(uninterrupted(checkpoint))
        if expected in (None, [], {}):
            raise ValueError("the uninterrupted run returned nothing to compare")
        record.write_bytes(pickle.dumps(expected))
        restart.now()
    elif restart.stage == "after":
        difference = _difference(_plain(resumed(checkpoint)), pickle.loads(record.read_bytes()), rtol, atol)
        _raise_differences("the resumed run differs from the uninterrupted one", _gather(difference))


@contextmanager
def nan_filled_memory() -> Iterator[None]:
    """Make `torch.empty` and its kin return NaN, so that reading uninitialised memory shows every time."""
    import torch
    import torch.utils.deterministic as settings

    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=warn_only or not deterministic)
    settings.fill_uninitialized_memory = True
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = filled
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


def _gather(value: Any) -> list[Any]:
    """Every rank's value, in rank order."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        values = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        return values
    jax = sys.modules.get("jax")
    if not jax or jax.process_count() < int(os.environ.get("WORLD_SIZE", 1)):
        raise RuntimeError("an invariant needs a torch or JAX process group: use @pytest.mark.ranks")
    import numpy
    from jax.experimental.multihost_utils import process_allgather

    mine = numpy.frombuffer(pickle.dumps(value), numpy.uint8)
    longest = int(process_allgather(numpy.array(mine.size)).max())
    rows = process_allgather(numpy.pad(mine, (0, longest - mine.size))).reshape(-1, longest)
    return [pickle.loads(row.tobytes()) for row in rows]  # pickle ignores the padding


def _to_device_of(model: Any, batch: Any) -> Any:
    from torch.utils._pytree import tree_map

    device = next(model.parameters()).device
    return tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "device") else leaf, batch)


def _plain(value: Any) -> Any:
    """Tensors, arrays and modules as lists and dicts of Python values."""
    if hasattr(value, "state_dict"):
        return _plain(value.state_dict())
    if hasattr(value, "full_tensor"):
        return value.full_tensor().tolist()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator):
        return [_plain(item) for item in value]
    return value


def _hashable(sample: Any) -> Any:
    if isinstance(sample, dict):
        return tuple((key, _hashable(item)) for key, item in sorted(sample.items()))
    return tuple(map(_hashable, sample)) if isinstance(sample, list) else sample


def _difference(got: Any, expected: Any, rtol: float, atol: float, place: str = "") -> str | None:
    """Where two plain values first differ. NaN equals nothing, since it is never a right answer."""
    parts: list[tuple[Any, Any, str]]
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        parts = [(got[key], expected[key], f"{place}[{key!r}]") for key in expected]
    elif isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        parts = [(*pair, f"{place}[{index}]") for index, pair in enumerate(zip(got, expected, strict=True))]
    else:
        numbers = isinstance(got, int | float) and isinstance(expected, int | float)
        if got == expected or (numbers and _is_close(got, expected, rtol, atol)):
            return None
        return f"{place}{' is' if place else 'got'} {_short(got)}, expected {_short(expected)}"
    for index, (part, expected_part, part_place) in enumerate(parts):
        if found := _difference(part, expected_part, rtol, atol, part_place):
            if isinstance(got, dict) or isinstance(part, list | dict):
                return found
            whole = f"{place}{' is' if place else 'got'} {_short(got)}, expected {_short(expected)}"
            return whole if index < 32 else found
    return None


def _is_close(got: float, expected: float, rtol: float, atol: float) -> bool:
    return math.isfinite(expected) and abs(got - expected) <= atol + rtol * abs(expected)


def _short(value: Any) -> str:
    if isinstance(value, list) and len(value) > 32:
        return f"{repr(value[:32])[:-1][:1000]}, ... {len(value) - 32} more]"
    return repr(value)[:1000]


def _raise_differences(what: str, by_rank: list[str | None]) -> None:
    __tracebackhide__ = True
    lines = [f"rank {rank}: {difference}" for rank, difference in enumerate(by_rank) if difference]
    if lines:
        raise AssertionError(f"{what}: " + "\n  ".join(lines))
