"""Reads the real values of what a check is given, and refuses what would pass whatever they are."""

import dataclasses
import enum
import math
import sys
from collections.abc import Iterator, Mapping, MappingView, Sized
from typing import Any

from distrepro.invariants.exchange import gather
from distrepro.invariants.values import snapshot


class Reading:
    """A snapshot of a module, tensor or container. All ranks read together, since shards are gathered."""

    def __init__(self, value: Any) -> None:
        self._has_values = False
        self._on_meta: list[str] = []  # the places of tensors on the meta device
        self._placeholders: list[str] = []  # and of those that look like what ZeRO-3 leaves of a parameter
        self.snapshot = snapshot(self._real(value, ""))

    def require_values(self, what: str, group: Any) -> None:
        """One rank may rightly have nothing, such as no samples, so the ranks are judged together."""
        by_rank = gather((self._has_values, self._on_meta, self._placeholders), group)
        for rank, (_, on_meta, _) in by_rank.items():
            if on_meta:
                raise ValueError(
                    f"{what}{on_meta[0]} is on the meta device on rank {rank}, and so has no values "
                    "to compare: load it first, or leave it out"
                )
        for place in self._placeholders:
            if all(place in placeholders for _, _, placeholders in by_rank.values()):
                raise ValueError(
                    f"{what}{place} is empty on every rank, as ZeRO-3 leaves a parameter that it has "
                    "partitioned: use the engine, its module or its parameters, whose values can be gathered"
                )
        if not any(has_values for has_values, _, _ in by_rank.values()):
            raise ValueError(
                f"{what} has nothing to compare, since it is None or empty on every rank: "
                "use weights, losses or samples"
            )

    def _real(self, value: Any, place: str) -> Any:
        if _is_module(value):
            return self._real_state(value, place)
        if hasattr(value, "state_dict"):
            return self._real(value.state_dict(), place)
        if hasattr(value, "local_shards"):  # torch's ShardedTensor
            return self._real([shard.tensor for shard in value.local_shards()], place)
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            if _is_placeholder(value):
                self._placeholders.append(place)
            return self._real_tensor(value, place)
        if _is_idle_optimizer_state(value):
            return value
        if isinstance(value, Mapping):
            return {key: self._real(item, f"{place}[{key!r}]") for key, item in value.items()}
        if isinstance(value, list | tuple | range | Iterator | MappingView):
            # Lazily, since a generator may go on to change a tensor that it has yielded.
            items: Any = value
            return (self._real(item, f"{place}[{index}]") for index, item in enumerate(items))
        if _is_record(value):
            return self._real(vars(value), place)
        is_empty = value is None or (isinstance(value, Sized) and len(value) == 0)
        self._has_values |= not is_empty
        return value

    def _real_state(self, module: Any, place: str) -> dict[str, Any]:
        """Its state dict, with ZeRO-3's parameters whole, and with the buffers that are not persistent."""
        is_partitioned = any(hasattr(weight, "ds_id") for weight in module.parameters())
        state = dict(module.state_dict(keep_vars=True) if is_partitioned else module.state_dict())
        for prefix, owner in module.named_modules():
            for name, buffer in owner.named_buffers(recurse=False):
                if name in owner._non_persistent_buffers_set:
                    state[f"{prefix}.{name}" if prefix else name] = buffer
        for name, item in state.items():
            read = self._real_tensor if hasattr(item, "is_meta") else self._real
            state[name] = read(item, f"{place}[{name!r}]")
        return state

    def _real_tensor(self, tensor: Any, place: str) -> Any:
        if getattr(tensor, "ds_numel", 0) and tensor.ds_status.name != "AVAILABLE":
            tensor = gathered_from_zero3(tensor)
        if getattr(tensor, "is_meta", False):
            self._on_meta.append(place)
            return "a tensor on the meta device"
        self._has_values |= math.prod(tensor.shape) > 0
        return tensor.to_dense() if getattr(tensor, "is_sparse", False) else tensor


def gathered_from_zero3(weight: Any) -> Any:
    # One at a time: of several gathers, some releases of ZeRO-3 wait only for the last.
    with sys.modules["deepspeed"].zero.GatheredParameters([weight]):
        return weight.detach().clone()


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _is_placeholder(tensor: Any) -> bool:
    """A state dict's tensors do not lead back to their parameters, so only their shape gives them away."""
    if tuple(tensor.shape) != (0,) or "float" not in str(tensor.dtype) or hasattr(tensor, "ds_id"):
        return False
    return "deepspeed" in sys.modules and sys.modules["deepspeed"].zero.Init.param_id > 0


def _is_idle_optimizer_state(value: Any) -> bool:
    """ZeRO-3 takes the parameters out of the optimizer that it is given, and leaves only the settings."""
    if not isinstance(value, dict) or value.keys() != {"state", "param_groups"}:
        return False
    return not value["state"] and not any(group.get("params", True) for group in value["param_groups"])


def _is_record(value: Any) -> bool:
    """An object that is compared by its attributes, since its own `==` cannot tell."""
    if callable(value) or isinstance(value, enum.Enum) or not hasattr(value, "__dict__"):
        return False
    compares_identity: bool = type(value).__eq__ is object.__eq__  # type: ignore[comparison-overlap]
    return compares_identity or dataclasses.is_dataclass(value)
