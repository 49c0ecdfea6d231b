"""Spares a rank a third of what pytest spends on a test.

Six times a test, pytest adds a handler to each logger that does not propagate, and takes it off again. torch
has dozens. Nothing runs on a rank between those times, so the handlers can stay where they are.
"""

import logging
from typing import Any

import _pytest.logging

_attached_to: dict[logging.Handler, list[Any]] = {}


class _Catching(_pytest.logging.catching_logs[Any]):
    def __enter__(self) -> Any:
        root, handler = logging.root, self.handler
        ends = [each for each in root.manager.loggerDict.values() if not getattr(each, "propagate", True)]
        if ends != _attached_to.get(handler):
            for logger in _attached_to.get(handler, ()):
                logger.removeHandler(handler)
            _attached_to[handler] = ends
        for logger in [root, *_attached_to[handler]]:
            if handler not in logger.handlers:
                logger.addHandler(handler)
        if self.level is not None:
            handler.setLevel(self.level)
            self.orig_level = root.level
            root.setLevel(min(root.level, self.level))
        return handler


def keep_handlers_attached() -> None:
    """Any other pytest keeps its own way, which is only slower."""
    if _pytest.logging.catching_logs.__slots__ == ("attached_loggers", "handler", "level", "orig_level"):
        vars(_pytest.logging)["catching_logs"] = _Catching
