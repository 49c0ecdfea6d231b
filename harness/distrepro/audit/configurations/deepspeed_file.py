"""The keys of a DeepSpeed file, and what each takes."""

from collections.abc import Sequence

from distrepro.audit.configurations.checks import (
    COUNT,
    FLAG,
    NAME,
    NUMBER,
    SIZE,
    Check,
    Schema,
    one_of,
    whole,
)
from distrepro.audit.configurations.model import Setting
from distrepro.audit.configurations.syntax import Document
from distrepro.errors import UserError

ZERO = "zero_optimization."
DEVICE = one_of("none", "cpu", "nvme")

_DTYPE = one_of(
    *("fp32", "fp16", "bf16"),
    **dict.fromkeys(["float32", "torch.float32", "float"], "fp32"),
    **dict.fromkeys(["float16", "torch.float16", "half"], "fp16"),
    **dict.fromkeys(["bfloat16", "torch.bfloat16"], "bf16"),
)
_SWITCH_TO_CPU = one_of(true="cpu", false="none")


def _each(check: Check, section: str, names: str) -> dict[str, Check]:
    return {section + name: check for name in names.split()}


CHECKS = {
    **_each(COUNT, "", "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **_each(NUMBER, "", "gradient_clipping gradient_predivide_factor"),
    **_each(FLAG, "", "prescale_gradients managed_gradient_accumulation dataloader_drop_last"),
    **_each(FLAG, "", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer wall_clock_breakdown"),
    "communication_data_type": _DTYPE,
    "gradient_allreduce_op": one_of("mean", "sum"),
    **_each(FLAG, "fp16.", "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
    **_each(NUMBER, "fp16.", "loss_scale min_loss_scale"),
    **_each(SIZE, "fp16.", "initial_scale_power loss_scale_window hysteresis"),
    **_each(FLAG, "bf16.", "enabled immediate_grad_update check_grad_overflow"),
    **_each(FLAG, "bf16.", "bf16_master_weights_and_grads bf16_optimizer_states"),
    "torch_autocast.enabled": FLAG,
    "torch_autocast.dtype": _DTYPE,
    "data_types.grad_accum_dtype": _DTYPE,
    **_each(NAME, "", "optimizer.type scheduler.type"),
    **_each(NUMBER, "optimizer.params.", "lr eps weight_decay momentum"),
    **_each(FLAG, "optimizer.params.", "torch_adam adam_w_mode"),
    ZERO + "stage": whole(0, 3),
    **_each(FLAG, ZERO, "overlap_comm contiguous_gradients reduce_scatter allgather_partitions"),
    **_each(FLAG, ZERO, "use_multi_rank_bucket_allreduce round_robin_gradients ignore_unused_parameters"),
    **_each(FLAG, ZERO, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params"),
    **_each(FLAG, ZERO, "allgather_sequential memory_efficient_linear parameter_alignment compute_grad_norm"),
    **_each(FLAG, ZERO, "elastic_checkpoint load_from_fp32_weights legacy_stage1"),
    **_each(FLAG, ZERO + "zero_quantized_", "weights nontrainable_weights gradients"),
    **_each(SIZE, ZERO, "reduce_bucket_size allgather_bucket_size prefetch_bucket_size sub_group_size"),
    **_each(SIZE, ZERO, "param_persistence_threshold model_persistence_threshold max_live_parameters"),
    **_each(SIZE, ZERO, "max_reuse_distance module_granularity_threshold zero_hpz_partition_size"),
    **_each(DEVICE, ZERO, "offload_optimizer.device offload_param.device"),
    **_each(FLAG, ZERO, "offload_optimizer.pin_memory offload_param.pin_memory"),
    ZERO + "offload_optimizer.ratio": NUMBER,
    # Older keys that take other values than today's.
    "zero_optimization": Check("a table of settings", {"true": 1, "false": 0}.get),
    **_each(_SWITCH_TO_CPU, ZERO, "cpu_offload cpu_offload_param cpu_offload_params"),
}
_SECTIONS = {
    "zero_optimization",
    ZERO + "offload_optimizer",
    ZERO + "offload_param",
    "fp16",
    "bf16",
    "bfloat16",
}
_SECTIONS |= {
    "torch_autocast",
    "data_types",
    "optimizer",
    "optimizer.params",
    "scheduler",
    "scheduler.params",
}
_WITH_STAGE3_PREFIX = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save module_granularity_threshold
    use_all_reduce_for_fetch_params allgather_sequential"""
_RENAMED = {
    **{f"{ZERO}stage3_{name}": ZERO + name for name in _WITH_STAGE3_PREFIX.split()},
    ZERO + "stage3_gather_fp16_weights_on_model_save": ZERO + "gather_16bit_weights_on_model_save",
    ZERO + "cpu_offload": ZERO + "offload_optimizer.device",
    ZERO + "cpu_offload_param": ZERO + "offload_param.device",
    ZERO + "cpu_offload_params": ZERO + "offload_param.device",
    "zero_optimization": ZERO + "stage",
}
SPELLINGS = [*CHECKS, *_RENAMED]


def _today(name: str) -> str:
    return name.replace("bfloat16.", "bf16.", 1) if name.startswith("bfloat16.") else _RENAMED.get(name, name)


# DeepSpeed converts text only in the sections that pydantic reads. Elsewhere "false" would count as true.
_SCHEMA = Schema(
    CHECKS, _SECTIONS, _today, lambda key: True, lambda key: key.startswith((ZERO, "fp16.", "bf16."))
)


def is_deepspeed_file(document: Document) -> bool:
    return any(document.has(name.partition(".")[0]) for name in [*CHECKS, *_SECTIONS])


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
