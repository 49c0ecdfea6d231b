"""The keys of a file that `accelerate config` writes, and what each takes."""

from collections.abc import Sequence
from dataclasses import replace

from distrepro.configurations.checks import COUNT, FLAG, NAME, NUMBER, SIZE, Check, Schema, one_of, whole
from distrepro.configurations.deepspeed_file import DEVICE, ZERO
from distrepro.configurations.model import Document, Entry, Setting

_DEVICES = ("GPU", "CPU", "NPU", "MLU", "SDAA", "MUSA", "XPU", "HPU", "NEURON")

NESTED = "deepspeed_config.deepspeed_config_file"
FSDP = "fsdp_config.fsdp_"
PARALLELISM = "parallelism_config.parallelism_config_"
DATA_PARALLEL = tuple(f"MULTI_{device}" for device in _DEVICES)
SHARDINGS = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")

# What accelerate writes into the DeepSpeed file that it makes.
_PASSED_ON = {
    "deepspeed_config.zero_stage": ZERO + "stage",
    "deepspeed_config.gradient_accumulation_steps": "gradient_accumulation_steps",
    "deepspeed_config.gradient_clipping": "gradient_clipping",
    "deepspeed_config.offload_optimizer_device": ZERO + "offload_optimizer.device",
    "deepspeed_config.offload_param_device": ZERO + "offload_param.device",
    "deepspeed_config.offload_optimizer_nvme_path": ZERO + "offload_optimizer.nvme_path",
    "deepspeed_config.offload_param_nvme_path": ZERO + "offload_param.nvme_path",
    "deepspeed_config.zero3_save_16bit_model": ZERO + "gather_16bit_weights_on_model_save",
}
_RENAMED = {**_PASSED_ON, "dynamo_backend": "dynamo_config.dynamo_backend"}


def _numbered(*words: str, **aliases: bool) -> Check:
    """Older files give torch's number for a choice."""
    return one_of(*words, **{str(number): word for number, word in enumerate(words, 1)}, **aliases)


CHECKS = {
    "compute_environment": one_of("LOCAL_MACHINE", "AMAZON_SAGEMAKER"),
    "distributed_type": one_of(
        *("NO", *DATA_PARALLEL, "DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA", "DATA_PARALLEL", "MODEL_PARALLEL"),
        TPU="XLA",
        false="NO",
    ),
    "mixed_precision": one_of("no", "fp16", "bf16", "fp8", false="no"),
    "fp16": FLAG,
    "num_processes": whole(-1),  # -1 leaves it to the command line
    "num_machines": COUNT,
    "use_cpu": FLAG,
    "dynamo_config.dynamo_backend": NAME,
    "deepspeed_config.zero_stage": whole(0, 3),
    "deepspeed_config.gradient_accumulation_steps": COUNT,
    "deepspeed_config.gradient_clipping": NUMBER,
    "deepspeed_config.offload_optimizer_device": DEVICE,
    "deepspeed_config.offload_param_device": DEVICE,
    "deepspeed_config.zero3_init_flag": FLAG,
    "deepspeed_config.zero3_save_16bit_model": FLAG,
    FSDP + "version": whole(1, 2),
    FSDP + "sharding_strategy": _numbered(*SHARDINGS),
    FSDP + "reshard_after_forward": _numbered(*SHARDINGS, true=True, false=False),
    FSDP + "auto_wrap_policy": one_of("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"),
    FSDP + "state_dict_type": _numbered("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT"),
    FSDP + "min_num_params": SIZE,
    **{FSDP + name: FLAG for name in ("offload_params", "cpu_ram_efficient_loading", "sync_module_states")},
    **{FSDP + name: FLAG for name in ("activation_checkpointing", "activation_checkpointing_offload")},
    **{FSDP + name: FLAG for name in ("use_orig_params", "forward_prefetch")},
    **{f"{PARALLELISM}{name}_size": COUNT for name in ("dp_replicate", "dp_shard", "tp", "cp", "sp")},
}
SPELLINGS = [*CHECKS, NESTED]


def _today(name: str) -> str:
    if name.startswith("fsdp_config.") and not name.startswith("fsdp_config.fsdp"):
        return name.replace("fsdp_config.", FSDP, 1)
    if name.startswith("dynamo_config.") and not name.startswith("dynamo_config.dynamo_"):
        return name.replace("dynamo_config.", "dynamo_config.dynamo_", 1)
    return _RENAMED.get(name, name)


_SCHEMA = Schema(
    CHECKS,
    {
        f"{name}_config"
        for name in ("deepspeed", "fsdp", "parallelism", "dynamo", "fp8", "megatron_lm", "mpirun")
    },
    _today,
    takes_auto=lambda key: key in ("gradient_accumulation_steps", "gradient_clipping"),
    takes_text=lambda key: True,
)


def settings_of(document: Document) -> Sequence[Setting]:
    settings = _SCHEMA.settings(document.entries)
    values = {each.key: each.value for each in settings if not each.ignored}
    kind = values.get("distributed_type")
    has_nested = kind == "DEEPSPEED" and nested_entry(document) is not None

    def in_effect(setting: Setting) -> Setting:
        section = setting.name.partition(".")[0]
        if section == "deepspeed_config" and kind != "DEEPSPEED":
            return replace(setting, ignored="accelerate uses it only where distributed_type is DEEPSPEED")
        if section == "fsdp_config" and kind != "FSDP":
            return replace(setting, ignored="accelerate uses it only where distributed_type is FSDP")
        if has_nested and setting.name in (*_PASSED_ON, "mixed_precision") and setting.value is not None:
            return replace(setting, ignored="accelerate refuses it beside deepspeed_config_file")
        if setting.key == "fp16" and "mixed_precision" in values:
            return replace(setting, ignored="mixed_precision has taken its place")
        if setting.key == "fp16":
            return replace(setting, key="mixed_precision", value="fp16" if setting.value else "no")
        return replace(setting, is_for_deepspeed=setting.name in _PASSED_ON)

    return [each if each.ignored else in_effect(each) for each in settings]


def nested_entry(document: Document) -> Entry | None:
    """The one that names a DeepSpeed file."""
    entries = (each for each in document.entries if each.name == NESTED and not each.is_replaced)
    return next((each for each in entries if each.value not in (None, "none")), None)
