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
    first, *others = _gather(_with_layouts(value))
    found = [None, *(_typed_difference(other, first, rtol, atol) for other in others)]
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
    initial = {name: weight.detach() for name, weight in reference.named_parameters()}
    unmoved = _plain(initial)
    if not (_difference(unmoved, _plain(expected), rtol, atol) or _missed_update(unmoved, expected, initial)):
        raise ValueError("the update is too small to tell from no step at all: scale the loss up")
    weights = step(model, torch.optim.SGD(model.parameters(), lr=1.0)) or dict(model.named_parameters())
    got = _plain(weights)
    difference = _difference(got, _plain(expected), rtol, atol) or _missed_update(got, expected, initial)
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
        expected = _with_layouts(uninterrupted(checkpoint))
        if expected[0] in (None, [], {}):
            raise ValueError("the uninterrupted run returned nothing to compare")
        record.write_bytes(pickle.dumps(expected))
        restart.now()
    elif restart.stage == "after":
        got = _with_layouts(resumed(checkpoint))
        difference = _typed_difference(got, pickle.loads(record.read_bytes()), rtol, atol)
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
    return _with_layouts(value)[0]


def _with_layouts(whole: Any) -> tuple[Any, dict[str, str]]:
    """The plain value, and what that loses: the dtype and shape of each array, by its place."""
    layouts = {}

    def plain(value: Any, place: str) -> Any:
        if hasattr(value, "state_dict"):
            return plain(value.state_dict(), place)
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            layouts[place] = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if hasattr(value, "full_tensor"):
            return value.full_tensor().tolist()
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Mapping):
            return {key: plain(item, f"{place}[{key!r}]") for key, item in value.items()}
        if isinstance(value, list | tuple | range | Iterator):
            return [plain(item, f"{place}[{index}]") for index, item in enumerate(value)]
        return value

    return plain(whole, ""), layouts


def _typed_difference(
    got: tuple[Any, dict[str, str]], expected: tuple[Any, dict[str, str]], rtol: float, atol: float
) -> str | None:
    for place, layout in expected[1].items():
        if got[1].get(place, layout) != layout:  # an array may stand against a list or a number
            return f"{place}{' is' if place else 'got'} {got[1][place]}, expected {layout}"
    return _difference(got[0], expected[0], rtol, atol)


def _missed_update(
    got: Mapping[str, Any], expected: Mapping[str, Any], initial: Mapping[str, Any]
) -> str | None:
    """Beside the weights a small update lies within any tolerance, so the error is held against it too."""
    import torch

    sized = [
        name
        for name, weight in expected.items()
        if weight.numel() and (weight.is_floating_point() or weight.is_complex())
    ]
    update = max(((expected[name] - initial[name]).abs().max().item() for name in sized), default=0.0)
    for name in sized:
        wanted = expected[name].cpu()
        error = (torch.as_tensor(got[name], dtype=torch.complex128, device="cpu") - wanted).abs()
        rounding = 2 * torch.finfo(expected[name].dtype).eps * wanted.abs()
        if (error > update / 10 + rounding).any():
            return f"[{name!r}] is off by {error.max().item():.3g}, where the update is at most {update:.3g}"
    return None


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
