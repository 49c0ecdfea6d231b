"""Notes what DDP does for each parameter, and who calls each collective."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from distrepro.ranks.worker.watching import collectives
from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.notes import Collective, Sync
from distrepro.vetting.observers.hashing import tensors_in, unseen
from distrepro.vetting.on_ranks.callers import is_called_within, user_line
from distrepro.vetting.on_ranks.state import RankState

_WRAPPERS = ("torch.nn.parallel.distributed", "torch.distributed.fsdp", "deepspeed.runtime.zero")


@dataclass
class _Wrapped:
    sync: Sync = "bypassed"  # until its forward pass runs


class Wrappers:
    def __init__(self, state: RankState) -> None:
        self._state = state
        self._of_parameter: dict[int, _Wrapped] = {}
        self._of_ddp: weakref.WeakKeyDictionary[Any, _Wrapped] = weakref.WeakKeyDictionary()
        self.lines: dict[str, str] = {}
        wrap(DistributedDataParallel, "__init__", self._wrap)
        wrap(DistributedDataParallel, "forward", self._forward)
        collectives.listeners.append(self._collective)

    def take(self, parameters: list[Any]) -> list[Sync]:
        """What DDP has done for each since this was last asked."""
        wrappers = [self._of_parameter.get(id(each)) for each in parameters]
        found: list[Sync] = [each.sync if each else "unwrapped" for each in wrappers]
        for each in filter(None, wrappers):
            each.sync = "bypassed"
        return found

    def _wrap(self, initialise: Any, ddp: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialise(ddp, *arguments, **keywords)
        self._of_ddp[ddp] = own = _Wrapped()
        reduced = (
            each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore
        )
        self._of_parameter |= {id(each): own for each in reduced if each.requires_grad}

    def _forward(self, forward: Any, ddp: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled() and ddp in self._of_ddp:
            own = self._of_ddp[ddp]
            own.sync = "averaged" if ddp.require_backward_grad_sync else "no_sync"
            self.lines[own.sync] = user_line()
        return forward(ddp, *arguments, **keywords)

    def _collective(self, name: str, given: dict[str, Any]) -> None:
        with unseen():
            size = max((each.numel() for each in tensors_in(list(given.values()))), default=0)
        callers = is_called_within(*_WRAPPERS, "torch.autograd"), is_called_within("transformers.trainer")
        self._state.tell(Collective(name, size, user_line(), self._state.is_before_backward, *callers))
