"""What becomes of the keys that all accelerate files have, and of those that set DeepSpeed up."""

from distrepro.configurations.accelerate_file import FSDP, NESTED, SPELLINGS
from distrepro.configurations.model import Configuration, Setting
from distrepro.hunting.configurations import deepspeed_plan
from distrepro.hunting.configurations.deepspeed_plan import HUNT, NO_BEARING
from distrepro.hunting.configurations.plans import Plan, Unused, Use, unused
from distrepro.hunting.example import RANKS, Value

FP8 = Unused("fp8 needs a GPU; bf16 ran in its place")

_REASONS = {
    NO_BEARING: "debug enable_cpu_affinity main_training_function",
    "it says where the job runs, and the hunt stays on this machine's CPU": """compute_environment use_cpu
        gpu_ids num_machines machine_rank main_process_ip main_process_port rdzv_backend same_network
        mpirun_config deepspeed_config.deepspeed_multinode_launcher deepspeed_config.deepspeed_hostfile
        deepspeed_config.deepspeed_exclusion_filter deepspeed_config.deepspeed_inclusion_filter""",
    "it is for TPUs": """downcast_bf16 tpu_name tpu_zone tpu_use_cluster tpu_use_sudo tpu_vm tpu_env commands
        command_file""",
    "fp8 needs a GPU": "fp8_config",
    "the hunt compiles nothing": "dynamo_config",
    "the hunt has no Megatron-LM": "megatron_lm_config",
    "it is about your model's layers": f"""deepspeed_config.deepspeed_moe_layer_cls_names
        {FSDP}transformer_layer_cls_to_wrap {FSDP}ignored_modules {FSDP}min_num_params""",
    "only FSDP1 uses it": f"""{FSDP}backward_prefetch {FSDP}backward_prefetch_policy {FSDP}forward_prefetch
        {FSDP}use_orig_params {FSDP}sync_module_states {FSDP}sharding_strategy""",
    "it is accelerate's own way to load a model, which did not run": f"{FSDP}cpu_ram_efficient_loading",
    "the hunt has no option for it": f"parallelism_config {NESTED}",
}


def left_out(setting: Setting) -> Unused:
    return unused(setting, _REASONS, SPELLINGS)


def ranks(hunts: tuple[str, ...], processes: Value) -> Use:
    """Every hunt has worlds of two and three. For any other number, it draws them."""
    return Use(hunts, RANKS, processes) if processes in (2, 3) else Use(hunts, RANKS)


def plan_for_deepspeed(configuration: Configuration) -> Plan:
    precision = configuration.get("mixed_precision")
    implied = [*deepspeed_plan.implied_by(configuration), Use(HUNT, "zero_init", True)]
    if precision == "fp8":
        implied.append(Use(HUNT, "bf16", True))
    if precision == "fp16":
        implied.append(Use(HUNT, "auto_cast", True))
    if not configuration.nested:  # accelerate then writes one, with stage 2, and "auto" for the other two
        implied += [
            Use(HUNT, "stage", 2),
            Use(HUNT, "gradient_accumulation_steps"),
            Use(HUNT, "gradient_clipping"),
        ]
    uses = {setting: _use_of(setting, configuration) for setting in configuration.settings}
    remark = "DeepSpeed itself ran, with the settings that accelerate would give it. accelerate did not run."
    return Plan(HUNT, uses, implied, remark)


def _use_of(setting: Setting, configuration: Configuration) -> Use | Unused:
    key, value = setting.key, setting.value
    if setting.is_for_deepspeed:
        return deepspeed_plan.use_of(setting, configuration)
    if key == NESTED and configuration.nested and not setting.ignored:
        return Use(HUNT, change="only that file's exercised settings ran")
    if value is None or setting.ignored:
        return left_out(setting)
    if key == "distributed_type":
        return Use(HUNT, change="DeepSpeed ran without accelerate")
    if key == "num_processes":
        return ranks(HUNT, value)
    if key == "mixed_precision":
        return FP8 if value == "fp8" else Use(HUNT, "fp16" if value == "fp16" else "bf16", value != "no")
    if key == "deepspeed_config.zero3_init_flag":
        return Use(HUNT, "zero_init", value)
    return left_out(setting)
