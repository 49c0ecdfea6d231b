"""Notices a module that comes from another place than the code whose version the result will name."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from distrepro.ranks.worker.messages import Note

# A package's or a module's dotted name -> where its files may be. A module's path has no suffix.
Places = Mapping[str, Sequence[str]]


class OtherCode(Note):
    reason: str


class OriginWatch:
    """Also a finder that finds nothing, so that it speaks before the module can hang or end the rank."""

    def __init__(self, places: Places, tell: Callable[[OtherCode], None]) -> None:
        self._places, self._tell = places, tell
        self._prefixes = tuple(f"{root}." for root in places)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        if self._is_watched(name):
            self._check(name, PathFinder.find_spec(name, path))

    def check_imported(self) -> None:
        """For what was imported before the watch began, or without the finders.

        Every step does this twice for thousands of modules, which is why its helpers have short cuts.
        """
        for name, module in list(sys.modules.items()):
            spec = spec_of(module) if self._is_watched(name) else None
            # A package may list another's module under a name of its own.
            if spec and (spec.name == name or name in self._places):
                self._check(name, spec)

    def _is_watched(self, name: str) -> bool:
        return name in self._places or name.startswith(self._prefixes)

    def _check(self, name: str, spec: ModuleSpec | None) -> None:
        if not (spec and spec.has_location and spec.origin):
            return
        root = name.partition(".")[0]
        if root not in self._places:  # a part of a namespace
            root = min((each for each in self._places if f"{name}.".startswith(f"{each}.")), key=len)
        places = self._places[root]
        if not any(is_at(spec.origin, place) for place in places):
            self._tell(
                OtherCode(
                    f"{name} comes from {spec.origin}, which is other code than the {root} under test: "
                    f"move it away, or take its folder off sys.path. It should come from {places[0]}"
                )
            )


def is_at(file: str, place: str) -> bool:
    """Whether `file` is in the package at `place`, or is the module there."""
    if file.startswith(place + os.sep) and os.pardir not in file and os.path.isabs(file):
        return True

    def matches(path: str, stem: str) -> bool:
        is_module = os.path.dirname(path) == os.path.dirname(stem) and path.startswith(f"{stem}.")
        return is_module or path.startswith(stem + os.sep)

    if matches(os.path.abspath(file), place):
        return True
    # Only folders are resolved: an installer may link each file to its own cache.
    folder, name = os.path.split(file)
    return matches(os.path.join(os.path.realpath(folder), name), os.path.realpath(place))


def spec_of(module: object) -> ModuleSpec | None:
    """Statically, since any attribute of a lazy module would load it."""
    if type(module) is ModuleType:
        spec = vars(module).get("__spec__")
    else:
        spec = inspect.getattr_static(module, "__spec__", None)
    return spec if isinstance(spec, ModuleSpec) else None
