"""The keys of a DeepSpeed file, and what each takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from distrepro.configurations.checks import COUNT, FLAG, NAME, NUMBER, SIZE, Check, Schema, one_of, whole
from distrepro.configurations.model import AUTO, Document, Setting, Value
from distrepro.errors import UserError

ZERO = "zero_optimization."
DEVICE = one_of("none", "cpu", "nvme")

_DTYPE = one_of(
    *("fp32", "fp16", "bf16"),
    **dict.fromkeys(["float32", "torch.float32", "float"], "fp32"),
    **dict.fromkeys(["float16", "torch.float16", "half"], "fp16"),
    **dict.fromkeys(["bfloat16", "torch.bfloat16"], "bf16"),
)


@dataclass(frozen=True)
class Key:
    check: Check
    option: str = ""  # of the deepspeed hunt, where that tries the key
    older_name: str = ""  # with `stage3_`, which most files still use


def _unhunted(check: Check, section: str, names: str) -> dict[str, Key]:
    return {section + name: Key(check) for name in names.split()}


def _hunted(check: Check, section: str, names: str) -> dict[str, Key]:
    return {section + name: Key(check, name) for name in names.split()}


def _stage3(check: Check, names: str) -> dict[str, Key]:
    return {ZERO + name: Key(check, f"stage3_{name}", f"{ZERO}stage3_{name}") for name in names.split()}


KEYS = {
    **_hunted(COUNT, "", "gradient_accumulation_steps"),
    **_unhunted(COUNT, "", "train_batch_size train_micro_batch_size_per_gpu"),
    **_hunted(NUMBER, "", "gradient_clipping gradient_predivide_factor"),
    **_hunted(FLAG, "", "prescale_gradients managed_gradient_accumulation"),
    **_unhunted(FLAG, "", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
    **_unhunted(FLAG, "", "dataloader_drop_last wall_clock_breakdown"),
    **_hunted(_DTYPE, "", "communication_data_type"),
    **_hunted(one_of("mean", "sum"), "", "gradient_allreduce_op"),
    **{f"{name}.enabled": Key(FLAG, name) for name in ("fp16", "bf16", "torch_autocast")},
    **_hunted(FLAG, "fp16.", "auto_cast consecutive_hysteresis"),
    **_unhunted(FLAG, "fp16.", "fp16_master_weights_and_grads"),
    **_hunted(NUMBER, "fp16.", "loss_scale min_loss_scale"),
    **_hunted(SIZE, "fp16.", "initial_scale_power loss_scale_window hysteresis"),
    **_hunted(FLAG, "bf16.", "immediate_grad_update check_grad_overflow"),
    **_hunted(FLAG, "bf16.", "bf16_master_weights_and_grads bf16_optimizer_states"),
    **_unhunted(_DTYPE, "torch_autocast.", "dtype"),
    **_hunted(_DTYPE, "data_types.", "grad_accum_dtype"),
    **{f"{name}.type": Key(NAME, f"{name}_type") for name in ("optimizer", "scheduler")},
    **_unhunted(NUMBER, "optimizer.params.", "lr eps weight_decay momentum"),
    **_unhunted(FLAG, "optimizer.params.", "torch_adam adam_w_mode"),
    **_hunted(whole(0, 3), ZERO, "stage"),
    **_hunted(FLAG, ZERO, "overlap_comm contiguous_gradients reduce_scatter allgather_partitions"),
    **_hunted(FLAG, ZERO, "use_multi_rank_bucket_allreduce round_robin_gradients parameter_alignment"),
    **_hunted(FLAG, ZERO, "memory_efficient_linear elastic_checkpoint"),
    **_unhunted(
        FLAG, ZERO, "ignore_unused_parameters compute_grad_norm load_from_fp32_weights legacy_stage1"
    ),
    **_unhunted(FLAG, ZERO + "zero_quantized_", "weights nontrainable_weights gradients"),
    **_hunted(SIZE, ZERO, "reduce_bucket_size allgather_bucket_size sub_group_size zero_hpz_partition_size"),
    **_stage3(
        FLAG, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential"
    ),
    **_stage3(SIZE, "prefetch_bucket_size param_persistence_threshold model_persistence_threshold"),
    **_stage3(SIZE, "max_live_parameters max_reuse_distance module_granularity_threshold"),
    **{f"{ZERO}{name}.device": Key(DEVICE, name) for name in ("offload_optimizer", "offload_param")},
    **_unhunted(FLAG, ZERO, "offload_optimizer.pin_memory offload_param.pin_memory"),
    **_unhunted(NUMBER, ZERO, "offload_optimizer.ratio"),
    # Older keys that take other values than today's.
    "zero_optimization": Key(Check("a table of settings", {"true": 1, "false": 0}.get)),
    **_unhunted(one_of(true="cpu", false="none"), ZERO, "cpu_offload cpu_offload_param cpu_offload_params"),
}
_SECTIONS = {key.rpartition(".")[0] for key in KEYS if "." in key} | {"bfloat16", "scheduler.params"}
_RENAMED = {
    **{key.older_name: name for name, key in KEYS.items() if key.older_name},
    ZERO + "stage3_gather_fp16_weights_on_model_save": ZERO + "gather_16bit_weights_on_model_save",
    ZERO + "cpu_offload": ZERO + "offload_optimizer.device",
    ZERO + "cpu_offload_param": ZERO + "offload_param.device",
    ZERO + "cpu_offload_params": ZERO + "offload_param.device",
    "zero_optimization": ZERO + "stage",
}
SPELLINGS = [*KEYS, *_RENAMED]
# The keys that a case's `settings` may name, each with its default where a file that lacks it is sure to get
# that. None stands for a key that is left out, where what DeepSpeed then takes depends on other settings.
DECIDABLE: dict[str, Value] = {
    ZERO + "stage": 0,
    ZERO + "offload_optimizer.device": "none",
    ZERO + "elastic_checkpoint": False,
    ZERO + "round_robin_gradients": False,
    ZERO + "use_all_reduce_for_fetch_params": False,
    ZERO + "overlap_comm": None,
    "data_types.grad_accum_dtype": None,
    "bf16.enabled": AUTO,  # accelerate and Lightning add it to a file that lacks it
    "fp16.enabled": AUTO,  # likewise
    "bf16.immediate_grad_update": AUTO,  # its default has changed between releases
}


def values_of(name: str) -> tuple[Value, ...]:
    """All that one of the `DECIDABLE` keys takes."""
    values = KEYS[name].check.values
    return (None, *values) if DECIDABLE[name] is None else values


def _today(name: str) -> str:
    return name.replace("bfloat16.", "bf16.", 1) if name.startswith("bfloat16.") else _RENAMED.get(name, name)


# DeepSpeed converts text only in the sections that pydantic reads. Elsewhere "false" would count as true.
_SCHEMA = Schema(
    {name: key.check for name, key in KEYS.items()},
    _SECTIONS,
    _today,
    takes_auto=lambda key: True,
    takes_text=lambda key: key.startswith((ZERO, "fp16.", "bf16.")),
)


def is_deepspeed_file(document: Document) -> bool:
    return any(document.has(name.partition(".")[0]) for name in [*KEYS, *_SECTIONS])


def settings_of(document: Document) -> Sequence[Setting]:
    if twice := next((entry for entry in document.entries if entry.is_replaced), None):
        raise UserError(
            f"{twice.where}: {twice.name} is given twice, or its section is; DeepSpeed refuses that"
        )
    settings = _SCHEMA.settings(document.entries)
    halves = {each.key: each for each in settings if each.key in ("fp16.enabled", "bf16.enabled")}
    if [each.value for each in halves.values()] == [True, True]:
        where = settings[0].where
        raise UserError(f"{where}: fp16.enabled and bf16.enabled are both true; DeepSpeed refuses that")
    return settings
