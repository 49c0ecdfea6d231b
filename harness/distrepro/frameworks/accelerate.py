"""How accelerate, and so transformers' `Trainer`, starts on a rank."""

import functools
import os
from typing import Any

STATE_MODULE = "accelerate.state"


def join_ranks_on_cpu(state: Any) -> None:
    """Without a GPU, accelerate takes each rank for a job of its own, unless it is told to use the CPU.

    Its variable for that is not enough: a bare `PartialState()` ignores it, and it turns DeepSpeed off.
    """
    initialise = state.PartialState.__init__

    @functools.wraps(initialise)
    def initialise_on_ranks(self: Any, cpu: bool = False, **options: Any) -> None:
        if not (cpu or self._shared_state or state.torch.cuda.is_available()):
            if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
                options["backend"] = options.get("backend") or "gloo"
            else:
                cpu = True
        initialise(self, cpu, **options)

    state.PartialState.__init__ = initialise_on_ranks
