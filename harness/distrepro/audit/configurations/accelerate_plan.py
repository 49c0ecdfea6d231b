"""Which hunts an accelerate file selects, and which of their options stands for which of its keys."""

from distrepro.audit.configurations import deepspeed_plan
from distrepro.audit.configurations.accelerate_file import DATA_PARALLEL, FSDP, NESTED, PARALLELISM, SPELLINGS
from distrepro.audit.configurations.deepspeed_file import ZERO
from distrepro.audit.configurations.deepspeed_plan import HUNT as DEEPSPEED
from distrepro.audit.configurations.deepspeed_plan import NO_BEARING
from distrepro.audit.configurations.model import Configuration, Setting
from distrepro.audit.configurations.plans import Open, Plan, Unused, Use, unused
from distrepro.hunting.example import RANKS, Value

TORCH = ("fsdp",)  # that hunt has DDP too

_FP8 = "fp8 needs a GPU; bf16 ran in its place"
_FSDP1 = "the file asks for FSDP1, which does not run without a GPU"
_GRID_RANKS = 4  # the fewest that give both dimensions of a mesh more than one rank
_WRAPS: dict[Value, str] = {"NO_WRAP": "root", "TRANSFORMER_BASED_WRAP": "blocks", "SIZE_BASED_WRAP": "layers"}
_STATE_DICTS: dict[Value, str] = {"SHARDED_STATE_DICT": "sharded", "FULL_STATE_DICT": "rank0"}
_SWITCHES = {FSDP + "offload_params": "offload", FSDP + "activation_checkpointing": "checkpoint_wrapper"}
_SHARDINGS = (FSDP + "reshard_after_forward", FSDP + "sharding_strategy")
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
    "only FSDP1 has it": f"""{FSDP}backward_prefetch {FSDP}backward_prefetch_policy {FSDP}forward_prefetch
        {FSDP}use_orig_params {FSDP}sync_module_states {FSDP}sharding_strategy""",
    "it is accelerate's own way to load a model, which did not run": f"{FSDP}cpu_ram_efficient_loading",
    "the hunt has no option for it": "parallelism_config",
}


def plan_for(configuration: Configuration) -> Plan:
    kind = configuration.get("distributed_type")
    if kind == "DEEPSPEED":
        return _for_deepspeed(configuration)
    if kind == "FSDP" or kind in DATA_PARALLEL:
        return _for_torch(configuration)
    why = "it trains in one process" if kind == "NO" else f"no hunt runs the distributed_type {kind}"
    return Plan(fates={setting: Unused("no hunt ran") for setting in configuration.settings}, untried=why)


def _ranks(hunts: tuple[str, ...], processes: Value) -> Use:
    return Use(hunts, RANKS, processes) if processes in (2, 3) else Use(hunts, RANKS, change="on small worlds")


def _for_deepspeed(configuration: Configuration) -> Plan:
    is_stage3 = configuration.get(ZERO + "stage") == 3
    precision = configuration.get("mixed_precision")

    def fate_of(setting: Setting) -> Use | Unused:
        key, value = setting.key, setting.value
        if setting.is_nested or (key.startswith((ZERO, "gradient_")) and key != setting.name):
            return deepspeed_plan.fate_of(setting, configuration)
        if key == NESTED and configuration.nested and not setting.ignored:
            return Use(DEEPSPEED)
        if value is None or setting.ignored:
            return unused(setting, _REASONS, SPELLINGS)
        if key == "distributed_type":
            return Use(DEEPSPEED, change="DeepSpeed ran without accelerate")
        if key == "num_processes":
            return _ranks(DEEPSPEED, value)
        if key == "mixed_precision":
            option = "fp16" if value == "fp16" else "bf16"
            return Unused(_FP8) if value == "fp8" else Use(DEEPSPEED, option, value != "no")
        if key == "deepspeed_config.zero3_init_flag":
            return Use(DEEPSPEED, "zero_init", value)
        return unused(setting, _REASONS, SPELLINGS)

    implied = deepspeed_plan.implied_by(configuration)
    implied += [Use(DEEPSPEED, "zero_init", True)] * is_stage3
    implied += [Use(DEEPSPEED, "bf16", True)] * (precision == "fp8")
    implied += [Use(DEEPSPEED, "auto_cast", True)] * (precision == "fp16")
    if not configuration.nested:  # accelerate writes a file with stage 2, and "auto" for these two
        implied += [Use(DEEPSPEED, "gradient_accumulation_steps"), Use(DEEPSPEED, "gradient_clipping")]
        implied.append(Use(DEEPSPEED, "stage", 2))
    remark = "DeepSpeed itself ran, with the settings that accelerate would give it. accelerate's code did not run."
    return Plan(DEEPSPEED, {each: fate_of(each) for each in configuration.settings}, implied, remark)


def _for_torch(configuration: Configuration) -> Plan:
    is_fsdp = configuration.get("distributed_type") == "FSDP"
    is_fsdp1 = is_fsdp and configuration.get(FSDP + "version", 1) == 1
    hunts = TORCH if is_fsdp else (*TORCH, "accelerate")
    strategy = _strategy(configuration, is_fsdp, is_fsdp1)
    is_grid = strategy in ("hsdp", "fsdp+tp")

    def fate_of(setting: Setting) -> Use | Unused:
        key, value = setting.key, setting.value
        if value is None or setting.ignored:
            return unused(setting, _REASONS, SPELLINGS)
        if key in ("distributed_type", FSDP + "version") and is_fsdp1:
            return Unused("FSDP1 does not run without a GPU; FSDP2 ran in its place")
        if key in ("distributed_type", FSDP + "version"):
            return Use(TORCH, "strategy", strategy, "torch ran without accelerate" * (key == "distributed_type"))
        if key == "num_processes" and is_grid:
            return Use(TORCH, RANKS, _GRID_RANKS, f"ran as {_GRID_RANKS}" * (value != _GRID_RANKS))
        if key == "num_processes":
            return _ranks(hunts, value)
        if key == "mixed_precision":
            use = Use(TORCH, "precision", "fp32" if value == "no" else value, "ran without a loss scaler" * (value == "fp16"))
            return Unused(_FP8) if value == "fp8" else use
        if key.startswith(PARALLELISM):
            return _dimension(key.removeprefix(PARALLELISM), value, strategy)
        return _fsdp_setting(setting, configuration, is_fsdp1)

    fates = {each: fate_of(each) for each in configuration.settings}
    # The script sets the accumulation, and accelerate reshards unless it is told not to.
    implied = [Use(TORCH, "strategy", strategy), Use(TORCH, "accumulation")]
    implied += [Use(TORCH, "reshard_after_forward", True)] * is_fsdp
    implied += [Use(TORCH, RANKS, _GRID_RANKS)] * is_grid
    implied += [Use(TORCH, "precision", "bf16")] * (configuration.get("mixed_precision") == "fp8")
    if is_fsdp1:
        stand_ins = [fate for fate in fates.values() if isinstance(fate, Use)]
        fates |= {each: Unused("FSDP2 ran with it, and FSDP1 did not") for each, fate in fates.items() if isinstance(fate, Use)}
        remark = "torch's FSDP2 ran in place of FSDP1, without accelerate. Any candidate above is FSDP2's."
        return Plan(hunts, fates, [*implied, *stand_ins], remark, _FSDP1)
    remark = "torch itself trained, with the settings that accelerate would give it. "
    remark += "accelerate's code did not run." if is_fsdp else "accelerate's loaders have a hunt of their own."
    return Plan(hunts, fates, implied, remark)


def _sharding(configuration: Configuration) -> Setting | None:
    """FSDP1's strategy, which has had two keys."""
    return next((each for key in _SHARDINGS if (each := configuration.find(key)) and isinstance(each.value, str)), None)


def _strategy(configuration: Configuration, is_fsdp: bool, is_fsdp1: bool) -> str:
    replicates, shards, splits = (
        configuration.get(f"{PARALLELISM}{name}_size", 1) != 1 for name in ("dp_replicate", "dp_shard", "tp")
    )
    if is_fsdp1:
        sharding = str(found.value) if (found := _sharding(configuration)) else ""
        return "hsdp" if sharding.startswith("HYBRID") else "fsdp"
    if splits:
        return "fsdp+tp" if shards else "tp"
    if replicates:
        return "hsdp" if shards else "ddp"
    return "fsdp" if is_fsdp else "ddp"


def _dimension(name: str, size: Value, strategy: str) -> Use | Unused:
    having = {"dp_replicate_size": ("hsdp", "ddp"), "dp_shard_size": ("fsdp", "hsdp", "fsdp+tp"), "tp_size": ("tp", "fsdp+tp")}
    if name not in having:
        return Unused("the hunt has no context or sequence parallelism")
    if size == 1:
        return Use(TORCH, "strategy", strategy) if strategy not in having[name] else Unused("the hunt's mesh is larger")
    if strategy not in having[name]:
        return Unused("the hunt's mesh lacks this dimension")
    if strategy in ("hsdp", "fsdp+tp"):
        return Use(TORCH, "strategy", strategy, "ran as 2" * (size != 2))
    return Use(TORCH, "strategy", strategy, "ran as the number of ranks")


def _fsdp_setting(setting: Setting, configuration: Configuration, is_fsdp1: bool) -> Use | Unused:
    key, value = setting.key, setting.value
    if is_fsdp1 and setting is _sharding(configuration):
        return Use(TORCH, "reshard_after_forward", value in ("FULL_SHARD", "HYBRID_SHARD"))
    if key == FSDP + "reshard_after_forward":
        is_valid = isinstance(value, bool) and not is_fsdp1
        return Use(TORCH, "reshard_after_forward", value) if is_valid else Unused("it is the other FSDP version's value")
    if key == FSDP + "auto_wrap_policy":
        return Use(TORCH, "wrap", _WRAPS[value], "ran with each layer wrapped" * (value == "SIZE_BASED_WRAP"))
    if key == FSDP + "state_dict_type":
        return Use(TORCH, "state_dict", _STATE_DICTS[value]) if value in _STATE_DICTS else Unused("only FSDP1 has it")
    if key in _SWITCHES:
        is_moot = key == FSDP + "offload_params" and value is True
        return Use(TORCH, _SWITCHES[key], value, "ran where the device is the CPU too" * is_moot)
    return unused(setting, _REASONS, SPELLINGS)
