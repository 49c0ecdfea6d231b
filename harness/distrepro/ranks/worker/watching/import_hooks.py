"""Watches what other code imports."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.unmocked import Real

__builtins__ = unmocked.BUILTINS


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class Heartbeat:
    """A finder that finds nothing, and calls `beat` now and then while new modules are being imported."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat
        self._seen: set[str] = set()
        self._last = 0.0

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in self._seen and Real.monotonic() - self._last > 0.05:
            self._last = Real.monotonic()
            self._beat()
        self._seen.add(name)


class _Watcher:
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action = name, action
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]
