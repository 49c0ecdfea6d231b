"""The settings of a configuration file that a case's bug needs."""

from typing import Any


def problem_with(settings: Any) -> str | None:
    return None if isinstance(settings, dict) else "must be a dict"
