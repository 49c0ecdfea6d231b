"""Copies of modules, tensors and containers, and where two of them differ."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_SHOWN = 32  # items of a list
_LONGEST_TEXT = 1000
_CHUNK = 2**16  # elements compared at a time, which bounds the memory


class Snapshot(NamedTuple):
    value: Any  # lists and dicts of numpy arrays and Python values
    layouts: dict[str, str]  # the dtype and shape that each array had, by its place


def snapshot(whole: Any) -> Snapshot:
    layouts = {}

    def copied(value: Any, place: str) -> Any:
        if hasattr(value, "state_dict"):
            return copied(value.state_dict(), place)
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            layouts[place] = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if hasattr(value, "tolist"):
            return _copied_array(value.full_tensor() if hasattr(value, "full_tensor") else value)
        if isinstance(value, Mapping):
            return {key: copied(item, f"{place}[{key!r}]") for key, item in value.items()}
        if isinstance(value, list | tuple | range | Iterator):
            return [copied(item, f"{place}[{index}]") for index, item in enumerate(value)]
        return value

    return Snapshot(copied(whole, ""), layouts)


def _copied_array(value: Any) -> Any:
    """A numpy array with exactly the same real numbers, or else Python values."""
    dtype = str(getattr(value, "dtype", "")).removeprefix("torch.")
    is_real = dtype.startswith(("bool", "int", "uint", "float", "bfloat"))
    if not is_real or math.prod(value.shape) < 2 or hasattr(value, "mask"):
        return value.tolist()
    import numpy

    is_narrow = "float" in dtype and value.dtype.itemsize < 4  # numpy lacks most of those types
    if hasattr(value, "detach"):
        value = (value.float() if is_narrow else value).numpy(force=True)
    return numpy.array(value, numpy.float32 if is_narrow else None, order="C")


def is_array(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def listed(value: Any, most: int | None = None) -> Any:
    """With lists in place of arrays, which are cut to `most` items."""
    if is_array(value):
        return value[(slice(most),) * value.ndim].tolist()
    if isinstance(value, dict):
        return {key: listed(item, most) for key, item in value.items()}
    return [listed(item, most) for item in value] if isinstance(value, list) else value


def short(value: Any) -> str:
    more = len(value) - _SHOWN if isinstance(value, list) or is_array(value) else 0
    text = repr(listed(value[:_SHOWN] if more > 0 else value, _LONGEST_TEXT // 2))
    return f"{text[:-1][:_LONGEST_TEXT]}, ... {more} more]" if more > 0 else text[:_LONGEST_TEXT]


def snapshot_difference(got: Snapshot, expected: Snapshot, rtol: float, atol: float) -> str | None:
    for place, layout in expected.layouts.items():
        if got.layouts.get(place, layout) != layout:  # an array may stand against a list or a number
            return _contrast(place, got.layouts[place], layout)
    return difference(got.value, expected.value, rtol, atol)


def difference(got: Any, expected: Any, rtol: float, atol: float, place: str = "") -> str | None:
    """Where two snapshots' values first differ. NaN equals nothing, since it is never a right answer."""
    if is_array(got) and is_array(expected) and got.shape == expected.shape:
        return _array_difference(got, expected, rtol, atol, place)
    got, expected = (side.tolist() if is_array(side) else side for side in (got, expected))
    parts: list[tuple[Any, Any, str]]
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        parts = [(got[key], expected[key], f"{place}[{key!r}]") for key in expected]
    elif isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        parts = [(*pair, f"{place}[{index}]") for index, pair in enumerate(zip(got, expected, strict=True))]
    elif not isinstance(got, list | dict) and _is_close(got, expected, rtol, atol):
        return None
    else:
        return _contrast(place, short(got), short(expected))
    for index, (part, expected_part, part_place) in enumerate(parts):
        if found := difference(part, expected_part, rtol, atol, part_place):
            if isinstance(got, dict) or isinstance(part, list | dict) or is_array(part) or index >= _SHOWN:
                return found
            return _contrast(place, short(got), short(expected))
    return None


def _array_difference(got: Any, expected: Any, rtol: float, atol: float, place: str) -> str | None:
    import numpy

    for start in range(0, got.size, _CHUNK):
        ours, theirs = (side.reshape(-1)[start : start + _CHUNK] for side in (got, expected))
        apart = ours != theirs
        if ours.dtype.kind == theirs.dtype.kind == "f" and apart.any():
            wide = theirs.astype(float)
            with numpy.errstate(all="ignore"):
                apart &= ~(numpy.isfinite(wide) & (abs(ours - wide) <= atol + rtol * abs(wide)))
        for offset in numpy.flatnonzero(apart):
            if not _is_close(ours[offset].item(), theirs[offset].item(), rtol, atol):
                index = numpy.unravel_index(start + offset, got.shape)
                index = index[:-1] if index[-1] < _SHOWN else index  # the row, where that shows the element
                place += "".join(f"[{each}]" for each in index)
                shown = [
                    side[index] if is_array(side[index]) else side.item(index) for side in (got, expected)
                ]
                return _contrast(place, *map(short, shown))
    return None


def _is_close(got: Any, expected: Any, rtol: float, atol: float) -> bool:
    if got == expected:
        return True
    numbers = isinstance(got, int | float) and isinstance(expected, int | float)
    return numbers and math.isfinite(expected) and abs(got - expected) <= atol + rtol * abs(expected)


def _contrast(place: str, got: str, expected: str) -> str:
    return f"{place}{' is' if place else 'got'} {got}, expected {expected}"
