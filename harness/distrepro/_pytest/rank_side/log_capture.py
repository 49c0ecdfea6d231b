"""Spares a rank a quarter of what pytest spends on a test.

Six times a test, pytest adds a handler to each logger that does not propagate, and takes it off again. torch
has dozens. Nothing runs on a rank between those times, so the handlers can stay where they are.
"""

import logging
from typing import Any

import _pytest.logging

_KNOWN_FIELDS = ("attached_loggers", "handler", "level", "orig_level")


def keep_handlers_attached() -> None:
    """Any other pytest keeps its own way, which is only slower."""
    if getattr(_pytest.logging.catching_logs, "__slots__", ()) == _KNOWN_FIELDS:
        vars(_pytest.logging)["catching_logs"] = _Catching


class _Catching:
    _holders: dict[logging.Handler, list[Any]] = {}  # noqa: RUF012
    _found: list[Any] | None = None  # pytest enters two in a row, so the first looks for both

    def __init__(self, handler: logging.Handler, level: int | None = None) -> None:
        self._handler, self._level = handler, level

    def __enter__(self) -> logging.Handler:
        handler, root = self._handler, logging.root
        loggers = _Catching._found or _ends_of_propagation()
        _Catching._found = None if _Catching._found else loggers
        if loggers != self._holders.get(handler):
            for logger in self._holders.get(handler, ()):
                logger.removeHandler(handler)
            self._holders[handler] = loggers
        for logger in loggers:
            if handler not in logger.handlers:
                logger.addHandler(handler)
        if self._level is not None:
            handler.setLevel(self._level)
            self._earlier_level = root.level
            root.setLevel(min(root.level, self._level))
        return handler

    def __exit__(self, *exception: object) -> None:
        _Catching._found = None
        if self._level is not None:
            logging.root.setLevel(self._earlier_level)


def _ends_of_propagation() -> list[Any]:
    everyone = logging.root.manager.loggerDict.values()
    return [logging.root, *[each for each in everyone if not getattr(each, "propagate", True)]]
