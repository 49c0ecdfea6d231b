"""What the checks of training need to know of a torch model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distrepro.invariants.exchange import from_first_rank


def first_ranks_copy(model: Any, group: Any) -> Any:
    """A copy of the model, with the weights and buffers of the group's first rank."""
    copied = copy.deepcopy(model)
    copied.load_state_dict(from_first_rank(moved(model.state_dict(), "cpu"), group)[1])
    return copied


def moved(value: Any, device: Any) -> Any:
    from torch.utils._pytree import tree_map

    result = tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, value)
    if hasattr(value, "_metadata"):  # a state dict's versions, which loading it reads
        result._metadata = value._metadata
    return result


def device_of(model: Any) -> Any:
    return next(model.parameters()).device


@contextmanager
def stale_optimizers(model: Any) -> Iterator[list[Any]]:
    """Lists the optimizers that step parameters which the model has replaced since, as sharding does."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    original, stale = set(model.parameters()), []

    def look(optimizer: Any, *arguments: Any) -> None:
        held = {weight for group in optimizer.param_groups for weight in group["params"]}
        if (held & original) - set(model.parameters()):
            stale.append(optimizer)

    with register_optimizer_step_pre_hook(look):
        yield stale
