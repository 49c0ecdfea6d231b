"""Work that is slow only the first time in a process, done once before the ranks are forked."""

import io
import sys
from functools import partial
from pathlib import Path

import torch

from distrepro.hunting.example import Example, Options
from distrepro.invariants.training.reference import Reference
from distrepro_hunts.common.models import MODEL_OPTIONS, batch_for, build_model, build_optimizer, loss_of

_EXAMPLES: list[Options] = [{}, {"optimizer": "momentum", "input": "embedding"}, {"optimizer": "adamw"}]


def warm_up_training() -> None:
    for options in _EXAMPLES:
        for dtype in (torch.float32, torch.bfloat16):
            example = Example(MODEL_OPTIONS, options, 0, 1, Path)
            reference = Reference(build_model(example), partial(build_optimizer, example), dtype=dtype)
            reference.step([batch_for(example, 0, 0, 0)], loss_of)
            reference.difference(reference.weights)
            torch.save(reference.weights, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()))
    # Starting a process group empties these caches, and to free them a rank would have to copy their pages.
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        getattr(rules, "clear_lru_cache", lambda: None)()
