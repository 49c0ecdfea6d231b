"""Checks that every rank calls together. A failure is raised on all ranks and shows each rank's part.

With `group`, a process group or a one-dimensional device mesh, a check is among those ranks alone.
"""

from distrepro.invariants.memory import nan_filled_memory
from distrepro.invariants.replicas import assert_replicas_agree
from distrepro.invariants.resuming import assert_resume_matches
from distrepro.invariants.samples import assert_each_sample_once
from distrepro.invariants.training.one_step import assert_step_matches_reference
from distrepro.invariants.training.several_steps import assert_training_matches_reference

__all__ = [
    "assert_each_sample_once",
    "assert_replicas_agree",
    "assert_resume_matches",
    "assert_step_matches_reference",
    "assert_training_matches_reference",
    "nan_filled_memory",
]
