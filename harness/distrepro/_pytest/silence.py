"""Holds back what pytest writes to the terminal."""

import io
from collections.abc import Callable

import pytest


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
