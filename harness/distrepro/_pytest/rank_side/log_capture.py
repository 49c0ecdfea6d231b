"""Spares a rank a quarter of what pytest spends on a test.

Six times a test, pytest adds a handler to each logger that does not propagate, and takes it off again. torch
has dozens. Nothing runs on a rank between those times, so the handlers can stay where they are.
"""

import itertools
import logging
from typing import Any

import _pytest.logging

_KNOWN_FIELDS = ("attached_loggers", "handler", "level", "orig_level")


def keep_handlers_attached() -> None:
    """Any other pytest keeps its own way, which is only slower."""
    if getattr(_pytest.logging.catching_logs, "__slots__", ()) == _KNOWN_FIELDS:
        vars(_pytest.logging)["catching_logs"] = _Catching


class _Attachments:
    """Where pytest's handlers are. Most phases find them as the last one left them, and change nothing."""

    def __init__(self) -> None:
        self._everyone: list[Any] = []
        self._loggers: list[Any] = []  # without the placeholders, which slow the search
        self._ends: list[Any] = []  # the loggers where propagation ends
        self._ours: list[logging.Handler] = []  # attached to each of those
        self._as_left: list[list[logging.Handler]] = []

    def review(self) -> None:
        if (everyone := list(logging.root.manager.loggerDict.values())) != self._everyone:
            self._everyone = everyone
            self._loggers = [each for each in everyone if hasattr(each, "propagate")]
        ends = [logging.root, *[each for each in self._loggers if not each.propagate]]
        if ends != self._ends or [each.handlers for each in ends] != self._as_left:
            for logger, handler in itertools.product(self._ends, self._ours):
                logger.removeHandler(handler)
            self._ends = ends
            self._attach_ours()

    def attach(self, handler: logging.Handler) -> None:
        if handler not in self._ours:
            self._ours.append(handler)
            self._attach_ours()

    def _attach_ours(self) -> None:
        for logger, handler in itertools.product(self._ends, self._ours):
            logger.addHandler(handler)
        self._as_left = [list(logger.handlers) for logger in self._ends]


class _Catching:
    _attachments = _Attachments()
    _is_inside_another = False  # pytest enters two in a row, so the first looks for both

    def __init__(self, handler: logging.Handler, level: int | None = None) -> None:
        self._handler, self._level = handler, level

    def __enter__(self) -> logging.Handler:
        handler, root = self._handler, logging.root
        if not _Catching._is_inside_another:
            self._attachments.review()
        _Catching._is_inside_another = not _Catching._is_inside_another
        self._attachments.attach(handler)
        if self._level is not None:
            handler.setLevel(self._level)
            self._earlier_level = root.level
            root.setLevel(min(root.level, self._level))
        return handler

    def __exit__(self, *exception: object) -> None:
        _Catching._is_inside_another = False
        if self._level is not None:
            logging.root.setLevel(self._earlier_level)
