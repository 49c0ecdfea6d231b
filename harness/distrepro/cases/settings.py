"""A case's `settings`: for each key of a DeepSpeed file, the values without which its bug cannot occur."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distrepro.errors import suggestion
from distrepro.text import one_line

Value = bool | int | str | None


@dataclass(frozen=True)
class Key:
    values: tuple[Value, ...]  # all that it takes
    default: Value = None
    has_default: bool = True  # every release has that default, and no trainer fills the key in


_FLAG = Key((False, True), False)
_DEVICE = Key(("none", "cpu", "nvme"), "none")

KEYS: Mapping[str, Key] = {
    "zero_optimization.stage": Key((0, 1, 2, 3), 0),
    "zero_optimization.offload_optimizer.device": _DEVICE,
    "zero_optimization.elastic_checkpoint": _FLAG,
    "zero_optimization.round_robin_gradients": _FLAG,
    "zero_optimization.use_all_reduce_for_fetch_params": _FLAG,
    # accelerate and Lightning add it to a file that lacks it.
    "bf16.enabled": Key((False, True), has_default=False),
    # Its default has changed between releases.
    "bf16.immediate_grad_update": Key((False, True), has_default=False),
    # None stands for a key that is left out, where what DeepSpeed then takes depends on other settings.
    "zero_optimization.overlap_comm": Key((None, False, True), None),
    "data_types.grad_accum_dtype": Key((None, "fp32", "fp16", "bf16"), None),
}


def problem_with(settings: Any) -> str | None:
    if not isinstance(settings, dict):
        return 'must map keys to lists of values, as in {"zero_optimization.stage": [1, 2]}'
    for name, values in settings.items():
        if name not in KEYS:
            hint = suggestion(str(name), KEYS)
            return f"has {one_line(repr(name), 100)}, which is no key that audit can decide.{hint}"
        allowed = list(map(repr, KEYS[name].values))  # as text, since True == 1
        if not (isinstance(values, list | tuple) and values and all(repr(v) in allowed for v in values)):
            return f"must give {name} a list of some of {', '.join(allowed)}"
    return None


def shown(value: Value) -> str:
    """As a configuration file has it."""
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
