"""Puts a wrapper between a function and its callers. It is called with the original and its arguments."""

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from distrepro.ranks.worker import unmocked

__builtins__ = unmocked.BUILTINS

Wrapper = Callable[..., Any]

entry_points: set[CodeType] = set()  # where other code comes into ours


def wrap(owner: Any, name: str, wrapper: Wrapper) -> Callable[[], None]:
    """The result undoes it, unless something else has replaced the attribute since."""
    function = getattr(owner, name)
    wrapped = _wrapped(function, wrapper)
    setattr(owner, name, wrapped)

    def undo() -> None:
        if getattr(owner, name) is wrapped:
            setattr(owner, name, function)

    return undo


def wrap_everywhere(module: Any, name: str, wrapper: Wrapper) -> None:
    """Also in the modules that have imported it."""
    replace_everywhere(module, name, _wrapped(getattr(module, name), wrapper))


def replace_everywhere(module: Any, name: str, new: object) -> None:
    function = getattr(module, name)
    for importer in [module, *sys.modules.values()]:
        if getattr(importer, "__dict__", {}).get(name) is function:
            setattr(importer, name, new)


def wrap_virtual_method(owner: type, name: str, wrapper: Wrapper) -> None:
    """Subclasses get the original, or pybind11 would call the wrapper as their override."""
    setattr(owner, name, _Method(owner, name, wrapper, lambda instance, kind: kind is owner))


def wrap_on_instances(owner: type, name: str, wrapper: Wrapper) -> None:
    """The class still gives the original, which tensor subclasses have as a key in their tables."""
    setattr(owner, name, _Method(owner, name, wrapper, lambda instance, kind: instance is not None))


def _wrapped(function: Any, wrapper: Wrapper) -> Any:
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(function, *arguments, **keywords)

    entry_points.add(wrapped.__code__)
    return functools.wraps(function)(wrapped)


class _Method:
    def __init__(self, owner: type, name: str, wrapper: Wrapper, applies: Callable[[Any, Any], bool]) -> None:
        self._method, self._wrapper, self._applies = vars(owner)[name], wrapper, applies
        entry_points.update((wrapper.__code__, _Method.__get__.__code__))

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        if not self._applies(instance, kind):
            return self._method.__get__(instance, kind)
        unbound = self._method.__get__(None, kind)
        # Not a function's `__get__`, on which the compiler of torch 2.6 fails.
        bound = functools.partial(self._wrapper, unbound, *([] if instance is None else [instance]))
        return functools.update_wrapper(bound, unbound)
