"""Adds to pytest's summary of warnings."""

import warnings

import pytest


def warn(
    item: pytest.Item, text: str, category: type[Warning] = UserWarning, place: tuple[str, int] | None = None
) -> None:
    """Not by `warnings.warn`, which a filter could turn into a failure."""
    file, line = place or (str(item.path), (item.location[1] or 0) + 1)
    message = warnings.WarningMessage(text, category, file, line)
    arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)
