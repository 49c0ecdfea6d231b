"""Adds to what pytest shows, or holds it back."""

import io
import warnings
from collections.abc import Callable

import pytest


def warn(
    item: pytest.Item, text: str, category: type[Warning] = UserWarning, place: tuple[str, int] | None = None
) -> None:
    """Not by `warnings.warn`, which a filter could turn into a failure."""
    file, line = place or (str(item.path), (item.location[1] or 0) + 1)
    message = warnings.WarningMessage(text, category, file, line)
    arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def silence(config: pytest.Config) -> Callable[[], str]:
    """Returns a function that ends the silence and gives what was held back, once."""
    if not config.pluginmanager.has_plugin("terminalreporter"):
        return str
    writer = config.get_terminal_writer()
    terminal, held = writer._file, io.StringIO()
    writer._file = held

    def end() -> str:
        was_silent, writer._file = writer._file is held, terminal
        return held.getvalue() if was_silent else ""

    return end
