"""Invariants of distributed training, for cases and for your own rank tests."""

from distrepro.cases.invariants import (
    assert_each_sample_once,
    assert_replicas_agree,
    assert_resume_matches,
    assert_step_matches_reference,
    nan_filled_memory,
)

__all__ = [
    "assert_each_sample_once",
    "assert_replicas_agree",
    "assert_resume_matches",
    "assert_step_matches_reference",
    "nan_filled_memory",
]
