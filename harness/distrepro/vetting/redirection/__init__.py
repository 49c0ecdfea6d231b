"""Makes a script that was written for GPUs run on CPU ranks. Importing this imports torch."""

import random
import sys
from collections.abc import Callable

import torch

from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.vetting.on_ranks.state import RankState
from distrepro.vetting.redirection import cuda, frameworks, groups, large_models, tensors, trackers

_FIRST_SEED = 1_907_531  # far from any that a script would choose


def install(state: RankState, take_seat: Callable[[int, int], None], accelerate_file: str | None) -> None:
    cuda.install(state)
    tensors.install(state)
    groups.install(state, take_seat)
    trackers.install()
    frameworks.install(state, accelerate_file)
    when_imported("transformers.modeling_utils", lambda module: large_models.install(state, module))


def seed(number: int) -> None:
    """Where a script sets no seed, its ranks differ, as they really would, and yet a run can be repeated."""
    random.seed(_FIRST_SEED + number)
    torch.manual_seed(_FIRST_SEED + number)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(_FIRST_SEED + number)
