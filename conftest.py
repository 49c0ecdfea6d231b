"""The plugin loads through its entry point, so this only says what to do when it is missing."""

import importlib.util

import pytest

if importlib.util.find_spec("distrepro") is None:
    raise pytest.UsageError("distrepro is not installed in this environment: pip install -e .")
