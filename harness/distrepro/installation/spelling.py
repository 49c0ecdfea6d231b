"""Tells a misspelt component from one that a release lacks. It runs in the Python under test."""

import difflib
import importlib
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_LONG_NAME = 10  # from this length on, two letters may be wrong


def respelt(candidates: Sequence[str]) -> str:
    """A place that exists, and that one of these missing ones seems to mean. Empty if there is none."""
    for candidate in candidates:
        try:
            if place := _nearest_place(candidate) or _in_another_module(candidate):
                return place
        except Exception:  # the look-alike does not import, so nothing shows that it was meant
            continue
    return ""


def _nearest_place(candidate: str) -> str:
    module, _, name = candidate.partition(":")
    top, *below = module.split(".")
    found: Any = importlib.import_module(top)
    path, attributes = [top], []
    for part in below:
        offered = [each.name for each in pkgutil.iter_modules(getattr(found, "__path__", []))]
        path.append(_nearest(part, offered))
        found = importlib.import_module(".".join(path))
    for part in name.split("."):
        attributes.append(part if hasattr(found, part) else _nearest(part, dir(found)))
        found = getattr(found, attributes[-1], None)
        if found is None:
            return ""
    return f"{'.'.join(path)}:{'.'.join(attributes)}"


def _in_another_module(candidate: str) -> str:
    """Where the module exists and lacks the name, which another one of its package has."""
    module, _, name = candidate.partition(":")
    if module not in sys.modules:
        return ""
    package, (first, *rest) = module.partition(".")[0], name.split(".")
    for other in sorted(sys.modules, key=len):
        found = vars(sys.modules[other]).get(first) if other.partition(".")[0] == package else None
        # A name that it has only imported from another package is not its own.
        is_own = str(getattr(found, "__module__", "")).partition(".")[0] == package
        if is_own and (not rest or hasattr(found, rest[0])):
            return f"{other}:{name}"
    return ""


def _nearest(name: str, offered: Iterable[str]) -> str:
    """`name` itself, unless it is a slip for one of the others."""
    near = [each for each in offered if each == name or is_slip(name, each)]
    return name if name in near else min(near, key=lambda each: _wrong_letters(name, each), default=name)


def is_slip(written: str, real: str) -> bool:
    """Names that differ in a number, such as two stages or versions, are those of different things."""
    if [*filter(str.isdigit, written)] != [*filter(str.isdigit, real)]:
        return False
    return _wrong_letters(written, real) <= (2 if len(written) >= _LONG_NAME else 1)


def _wrong_letters(written: str, real: str) -> int:
    blocks = difflib.SequenceMatcher(None, written.lower(), real.lower()).get_matching_blocks()
    return max(len(written), len(real)) - sum(block.size for block in blocks)
