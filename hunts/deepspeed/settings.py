"""The options that stand for keys of DeepSpeed's JSON file, and the configuration that they make."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch

from distrepro.cases import NotOffered
from distrepro.hunting.example import Example, Option, Value

Condition = Callable[[Example], Any]


class Setting(NamedTuple):
    key: str  # its sections and its name, with dots between
    option: Option
    applies: Condition


# DeepSpeed ignores some keys that it does not know, so its parsers are searched for each one's name.
_PARSERS = ("config.py", "constants.py", "precision_config.py", "zero/config.py", "zero/offload_config.py")
_WORDS = {
    word
    for path in (Path(deepspeed.__file__).parent / "runtime" / name for name in _PARSERS)
    if path.exists()
    for word in re.findall(r"\w+", path.read_text(encoding="utf-8"))
}


def _is_offered(key: str) -> bool:
    return _WORDS.issuperset(key.split("."))


def _setting(key: str, *values: Value, when: Condition = lambda example: True, **odds: Any) -> Setting:
    odds = odds if _is_offered(key) else {"chance": 0.0}
    return Setting(key, Option(*values, setting=True, **odds), when)


def _zero(name: str, stages: str, *values: Value, **odds: Any) -> Setting:
    return _setting(f"zero_optimization.{name}", *values, when=lambda e: str(e["stage"]) in stages, **odds)


def _fp16(name: str, *values: Value) -> Setting:
    return _setting(f"fp16.{name}", *values, when=lambda example: example["fp16"])


def _bf16(name: str, *values: Value, when: Condition, **odds: Any) -> Setting:
    return _setting(f"bf16.{name}", *values, when=lambda e: dtype_of(e) == torch.bfloat16 and when(e), **odds)


def dtype_of(example: Example) -> torch.dtype:
    return torch.float16 if example["fp16"] else torch.bfloat16 if example["bf16"] else torch.float32


def uses_bf16_optimizer(example: Example) -> bool:
    """Whether the engine takes its wrapper for bf16 in place of ZeRO's."""
    is_chosen = example["stage"] == 1 and dtype_of(example) == torch.bfloat16
    return is_chosen and example["grad_accum_dtype"] == "fp32" and not _offloads(example)


def _has_zero(example: Example) -> bool:
    return bool(example["stage"])


def _offloads(example: Example) -> bool:
    return _has_zero(example) and example["offload_optimizer"] == "cpu"


def _has_zero_optimizer(example: Example) -> bool:
    return _has_zero(example) and not uses_bf16_optimizer(example)


# A key at its first value is left out, but for the sizes: DeepSpeed's own would take gigabytes.
SETTINGS = {
    "stage": _setting("zero_optimization.stage", 0, 1, 2, 3, main=True),
    # The step.
    "gradient_accumulation_steps": _setting("gradient_accumulation_steps", 1, 2, 3, chance=0.5),
    "managed_gradient_accumulation": _setting("managed_gradient_accumulation", True, False, chance=0.1),
    "gradient_clipping": _setting("gradient_clipping", None, 0.0, 0.3, 100.0, chance=0.7),
    "optimizer_type": _setting("optimizer.type", None, "Adam", "AdamW", "Adagrad", "SGD", chance=0.15),
    "scheduler_type": _setting(
        "scheduler.type", None, "WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", chance=0.15
    ),
    # Precision.
    "fp16": _setting("fp16.enabled", False, True, chance=0.15),
    "auto_cast": _fp16("auto_cast", False, True),
    "loss_scale": _fp16("loss_scale", 0, 128, 1),
    "initial_scale_power": _fp16("initial_scale_power", 16, 8, 20),
    "loss_scale_window": _fp16("loss_scale_window", 1000, 1),
    "hysteresis": _fp16("hysteresis", 2, 1),
    "consecutive_hysteresis": _fp16("consecutive_hysteresis", False, True),
    "min_loss_scale": _fp16("min_loss_scale", 1, 4),
    "bf16": _setting("bf16.enabled", False, True, when=lambda example: not example["fp16"], chance=0.45),
    "immediate_grad_update": _bf16(
        "immediate_grad_update", None, False, True, when=uses_bf16_optimizer, chance=0.7
    ),
    "check_grad_overflow": _bf16("check_grad_overflow", None, False, True, when=_has_zero_optimizer),
    "bf16_master_weights_and_grads": _bf16(
        "bf16_master_weights_and_grads", False, True, when=_has_zero_optimizer, chance=0.1
    ),
    "bf16_optimizer_states": _bf16(
        "bf16_optimizer_states",
        False,
        True,
        when=lambda example: value_of(example, "bf16_master_weights_and_grads"),
        chance=0.9,
    ),
    "grad_accum_dtype": _setting(
        "data_types.grad_accum_dtype", None, "fp32", "bf16", when=_has_zero, chance=0.55
    ),
    "torch_autocast": _setting(
        "torch_autocast.enabled", False, True, when=lambda e: dtype_of(e) == torch.float32, chance=0.1
    ),
    # Communication.
    "communication_data_type": _setting("communication_data_type", None, "fp32", "bf16", "fp16", chance=0.15),
    "prescale_gradients": _setting("prescale_gradients", False, True, chance=0.08),
    "gradient_predivide_factor": _setting("gradient_predivide_factor", 1.0, 2.0, 4.0, chance=0.08),
    "gradient_allreduce_op": _setting(
        "gradient_allreduce_op", "mean", "sum", when=lambda example: example["stage"] < 3, chance=0.1
    ),
    "overlap_comm": _zero("overlap_comm", "123", None, False, True, chance=0.7),
    "contiguous_gradients": _zero("contiguous_gradients", "123", True, False),
    "reduce_scatter": _zero("reduce_scatter", "123", True, False),
    "reduce_bucket_size": _zero("reduce_bucket_size", "123", 2000, 4, 50, 200),
    # Stages 1 and 2.
    "allgather_bucket_size": _zero("allgather_bucket_size", "12", 2000, 4, 50, 200),
    "allgather_partitions": _zero("allgather_partitions", "12", True, False),
    "use_multi_rank_bucket_allreduce": _zero("use_multi_rank_bucket_allreduce", "12", True, False),
    "round_robin_gradients": _zero("round_robin_gradients", "12", False, True),
    "parameter_alignment": _zero("parameter_alignment", "12", False, True, chance=0.15),
    "elastic_checkpoint": _zero("elastic_checkpoint", "12", False, True, chance=0.15),
    # Stage 3.
    "sub_group_size": _zero("sub_group_size", "3", 2000, 1, 100),
    "stage3_prefetch_bucket_size": _zero("stage3_prefetch_bucket_size", "3", 200, 0, 50, 2000),
    "stage3_param_persistence_threshold": _zero("stage3_param_persistence_threshold", "3", 0, 20, 2000),
    "stage3_model_persistence_threshold": _zero("stage3_model_persistence_threshold", "3", 2000, 30),
    "stage3_max_live_parameters": _zero("stage3_max_live_parameters", "3", 2000, 0, 100),
    "stage3_max_reuse_distance": _zero("stage3_max_reuse_distance", "3", 2000, 0, 100),
    "stage3_module_granularity_threshold": _zero(
        "stage3_module_granularity_threshold", "3", 0, 60, 2000, chance=0.15
    ),
    "stage3_use_all_reduce_for_fetch_params": _zero(
        "stage3_use_all_reduce_for_fetch_params", "3", False, True
    ),
    "stage3_allgather_sequential": _zero("stage3_allgather_sequential", "3", False, True, chance=0.15),
    "stage3_gather_16bit_weights_on_model_save": _zero(
        "stage3_gather_16bit_weights_on_model_save", "3", False, True, chance=0.7
    ),
    "zero_hpz_partition_size": _zero("zero_hpz_partition_size", "3", 1, 2, chance=0.1),
    "memory_efficient_linear": _zero("memory_efficient_linear", "3", True, False),
    # Offload.
    "offload_optimizer": _zero("offload_optimizer.device", "123", "none", "cpu", chance=0.25),
    "offload_optimizer_pin_memory": _setting(
        "zero_optimization.offload_optimizer.pin_memory", None, False, True, when=_offloads
    ),
    "offload_param": _zero("offload_param.device", "3", "none", "cpu", chance=0.25),
    "offload_param_pin_memory": _setting(
        "zero_optimization.offload_param.pin_memory",
        None,
        False,
        True,
        when=lambda example: value_of(example, "offload_param") == "cpu",
    ),
}
_SIZES = re.compile(r"(bucket|group)_size|persistence_threshold|stage3_max_")


def value_of(example: Example, name: str) -> Any:
    """The option is not read where it has no effect."""
    setting = SETTINGS[name]
    return example[name] if setting.applies(example) else setting.option.values[0]


def configuration(example: Example, rows: int) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": rows,
        # DeepSpeed's own optimizers need a compiler.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    for name, (key, option, applies) in SETTINGS.items():
        if applies(example) and (_SIZES.search(name) or example[name] != option.values[0]):
            if not _is_offered(key):
                raise NotOffered(f"this release has no {key}")
            *sections, last = key.split(".")
            place = config
            for section in sections:
                place = place.setdefault(section, {})
            place[last] = example[name]
    if "torch_autocast" in config:
        config["torch_autocast"]["dtype"] = "bfloat16"
    if example["optimizer_type"] == "Adagrad" and _offloads(example):
        raise NotOffered("with offload, Adagrad needs a compiler")
    if example.world_size % (value_of(example, "zero_hpz_partition_size") or 1):
        raise NotOffered("zero_hpz_partition_size must divide the number of ranks")
    return config
