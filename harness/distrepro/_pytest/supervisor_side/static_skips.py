"""Tests that are known not to run before any rank starts."""

import contextlib

import pytest
from _pytest.skipping import evaluate_skip_marks

from distrepro.ranks.worker.forking import rank_variables


def skip_reason(item: pytest.Item) -> str | None:
    """What pytest would say in this process."""
    with contextlib.suppress(Exception, pytest.fail.Exception):  # the ranks report a faulty marker
        if skip := evaluate_skip_marks(item):
            return skip.reason
    owners = (getattr(item, "cls", None), getattr(item, "function", None))
    skipped = next((owner for owner in owners if getattr(owner, "__unittest_skip__", False)), None)
    is_unittest = type(item).__name__ == "TestCaseFunction"
    return getattr(skipped, "__unittest_skip_why__", "") if skipped and is_unittest else None


def reason_on_any_rank(item: pytest.Item) -> str | None:
    """None where the ranks may see it otherwise: "skip unless WORLD_SIZE is set" must not skip."""
    marks = item.iter_markers("skipif")
    conditions = [condition for mark in marks for condition in (*mark.args, mark.kwargs.get("condition"))]
    is_evaluated_later = any(isinstance(condition, str) for condition in conditions)
    return None if rank_variables.readers or is_evaluated_later else skip_reason(item)
