"""An example's optimizer and schedule, as DeepSpeed is given them and as one process builds them."""

from typing import Any

import torch
from deepspeed.runtime import lr_schedules

from distrepro.hunting.example import Example
from distrepro_hunts.common import models

_RATE = 0.1
_WARMUP = {"warmup_min_lr": _RATE / 2, "warmup_max_lr": _RATE, "warmup_num_steps": 2}
_SCHEDULES: dict[str, dict[str, Any]] = {
    "WarmupLR": _WARMUP,
    "WarmupDecayLR": {**_WARMUP, "total_num_steps": 6, "warmup_type": "linear"},
    "WarmupCosineLR": {"warmup_min_ratio": 0.5, "warmup_num_steps": 2, "total_num_steps": 6},
    "OneCycle": {
        "cycle_min_lr": _RATE / 2,
        "cycle_max_lr": _RATE,
        "cycle_first_step_size": 2,
        "cycle_momentum": False,
    },
}


def has_schedule(example: Example) -> bool:
    return bool(example["scheduler_type"] or example["schedule"])


def state_keys(example: Example) -> tuple[str, ...]:
    """Of the optimizer's state that has a value for each weight."""
    kinds = {"sgd": (), "momentum": ("momentum_buffer",), "SGD": ("momentum_buffer",), "Adagrad": ("sum",)}
    return kinds.get(example["optimizer_type"] or example["optimizer"], ("exp_avg", "exp_avg_sq"))


def plain_optimizer(example: Example, model: Any) -> tuple[Any, Any]:
    """A schedule that the configuration names is DeepSpeed's own class, so its formula is not checked."""
    if kind := example["optimizer_type"]:
        # DeepSpeed documents that its "Adam" decays weights as AdamW does.
        build = getattr(torch.optim, "AdamW" if kind == "Adam" else kind)
        optimizer = build(models.parameter_groups(example, model), **_optimizer_parameters(example))
    else:
        optimizer = models.unscheduled_optimizer(example, model)
    if kind := example["scheduler_type"]:
        return optimizer, getattr(lr_schedules, kind)(optimizer, **_SCHEDULES[kind])
    return optimizer, models.build_scheduler(example, optimizer)


def optimizer_arguments(example: Example, model: Any, config: dict[str, Any]) -> dict[str, Any]:
    """For `deepspeed.initialize`. What belongs in the configuration is added to `config`."""
    arguments: dict[str, Any] = {}
    if example["optimizer_type"]:
        without_compiler = {"torch_adam": True} if example["optimizer_type"].startswith("Adam") else {}
        config["optimizer"]["params"] = {**_optimizer_parameters(example), **without_compiler}
        groups = arguments["model_parameters"] = models.parameter_groups(example, model)
    else:
        arguments["optimizer"] = models.unscheduled_optimizer(example, model)
        groups = arguments["optimizer"].param_groups
    if example["frozen"] and example["optimizer_holds_frozen"]:
        groups[0]["params"] += [weight for weight in model.parameters() if not weight.requires_grad]
    if kind := example["scheduler_type"]:
        config["scheduler"]["params"] = _SCHEDULES[kind]
    elif example["schedule"]:
        arguments["lr_scheduler"] = lambda optimizer: models.build_scheduler(example, optimizer)
    return arguments


def _optimizer_parameters(example: Example) -> dict[str, Any]:
    own = {"momentum": 0.9} if example["optimizer_type"] == "SGD" else {"eps": 0.01}
    return {"lr": _RATE, "weight_decay": example["weight_decay"], **own}
