"""Which option of the deepspeed hunt stands for which of DeepSpeed's keys."""

from distrepro.configurations.deepspeed_file import KEYS, SPELLINGS, ZERO
from distrepro.configurations.model import AUTO, Configuration, Setting
from distrepro.hunting.configurations.plans import Open, Plan, Unused, Use, unused
from distrepro.hunting.example import Value

HUNT = ("deepspeed",)
NO_BEARING = "it does not bear on what training computes"
_BITING_NORM = 0.3  # the tiny model's gradients are larger than this

# Whether a user's model fills one bucket or a thousand is not in the file, so these are varied.
_BUCKETS = (
    *("reduce_bucket_size", "allgather_bucket_size", "sub_group_size", "stage3_prefetch_bucket_size"),
    *("stage3_param_persistence_threshold", "stage3_max_live_parameters", "stage3_max_reuse_distance"),
)
_SIZES = (*_BUCKETS, "stage3_model_persistence_threshold", "stage3_module_granularity_threshold")
OPTIONS = {name: key.option for name, key in KEYS.items() if key.option}
_CLASSES = {
    "optimizer_type": ["Adam", "AdamW", "Adagrad", "SGD"],
    "scheduler_type": ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle"],
}
_NVME_KEYS = "nvme_path buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write fast_init"
_REASONS = {
    NO_BEARING: """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers
        tensorboard wandb comet csv_monitor monitor_config comms_logger flops_profiler disable_python_gc""",
    "the hunt has batches of its own": "train_batch_size train_micro_batch_size_per_gpu dataloader_drop_last",
    "the hunt sets it to suit its model and the CPU": """optimizer.params scheduler.params
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""",
    "it is for offload to NVMe, which does not run here": " ".join(
        [
            "aio",
            *(f"{ZERO}offload_{what}.{key}" for what in ("optimizer", "param") for key in _NVME_KEYS.split()),
        ]
    ),
    "quantised weights and communication need GPU kernels": f"""weight_quantization quantization
        {ZERO}zero_quantized_weights {ZERO}zero_quantized_nontrainable_weights
        {ZERO}zero_quantized_gradients""",
    "pinned memory needs a GPU": f"""{ZERO}offload_optimizer.pin_memory {ZERO}offload_param.pin_memory
        {ZERO}cpu_offload_use_pin_memory""",
    "the hunt compiles nothing": "compile",
    "the hunt runs DeepSpeed's data parallelism alone": """pipeline tensor_parallel expert_parallel
        sequence_parallel_size seq_parallel_communication_data_type use_data_before_expert_parallelism""",
    "the hunt has no option for it": f"""activation_checkpointing checkpoint data_types data_efficiency
        autotuning hybrid_engine datastates disable_allgather torch_autocast optimizer.legacy_fusion
        {ZERO}zenflow {ZERO}reflow {ZERO}leaf_module {ZERO}offload_optimizer.super_offload""",
    "the hunt has no option for it, and recent releases of DeepSpeed refuse it": f"""amp nebula elasticity
        compression_training quantize_training sparse_gradients sparse_attention eigenvalue graph_harvesting
        curriculum_learning progressive_layer_drop {ZERO}mics_shard_size {ZERO}mics_hierarchical_params_gather
        {ZERO}zeropp_loco_param""",
}


def plan_for(configuration: Configuration) -> Plan:
    uses = {setting: use_of(setting, configuration) for setting in configuration.settings}
    return Plan(HUNT, uses, implied_by(configuration))


def implied_by(configuration: Configuration) -> list[Use]:
    implied = [Use(HUNT, option) for option in _BUCKETS]
    # DeepSpeed works the accumulation out from these two and the number of ranks, which is not in the file.
    whole, micro = map(configuration.get, ("train_batch_size", "train_micro_batch_size_per_gpu"))
    if configuration.owner == "deepspeed" and whole and micro and (whole != micro or whole == AUTO):
        implied.append(Use(HUNT, "gradient_accumulation_steps"))
    for name in ("offload_optimizer", "offload_param"):
        if configuration.get(f"{ZERO}{name}.device") == "nvme":
            implied.append(Use(HUNT, name, "cpu"))
    return implied


def use_of(setting: Setting, configuration: Configuration) -> Use | Unused:
    option, value = OPTIONS.get(setting.key), setting.value
    autocasts = configuration.get("torch_autocast.enabled") is True
    if setting.key == "torch_autocast.dtype" and value and autocasts:
        return Use(HUNT, "torch_autocast", True) if value == "bf16" else Unused("bf16 ran in its place")
    if option is None or value is None or setting.ignored:
        return unused(setting, _REASONS, SPELLINGS)
    if value == AUTO and option == "fp16" and configuration.get("bf16.enabled") is True:
        return Use(HUNT, option, False, "ran as false, since bf16 is on")
    if option in _SIZES and value != 0:
        return Use(HUNT, option, Open.VARIED, "shrunk to suit the tiny model")
    if value == AUTO:
        return Use(HUNT, option, Open.VARIED, "the script decides it")
    return _use_of_value(option, value, configuration)


def _use_of_value(option: str, value: Value, configuration: Configuration) -> Use | Unused:
    if option in _CLASSES:
        if not (name := next((each for each in _CLASSES[option] if each.lower() == value), None)):
            return Unused(f"the hunt has only {', '.join(_CLASSES[option])}, and ran its own in its place")
        if name == "Adam" and configuration.get("optimizer.params.adam_w_mode") is False:
            return Unused("the hunt's Adam has adam_w_mode on, and it ran its own optimizers in its place")
        is_fused = name in ("Adam", "AdamW") and configuration.get("optimizer.params.torch_adam") is not True
        change = "ran as torch's, not as DeepSpeed's compiled kernel" if is_fused else ""
        return Use(HUNT, option, name, change)
    if value == "nvme":
        return Unused("offload to NVMe does not run here; offload to the CPU ran in its place")
    if (option, value) == ("offload_optimizer", "cpu"):
        return Use(HUNT, option, value, "ran with torch's optimizers, not with DeepSpeed's compiled CPU Adam")
    if (option, value) == ("offload_param", "cpu"):
        return Use(HUNT, option, value, "ran where the device is the CPU too")
    if option == "gradient_clipping" and value not in (0, _BITING_NORM):
        change = f"ran as {_BITING_NORM}, which the tiny model's gradients exceed"
        return Use(HUNT, option, _BITING_NORM, change)
    return Use(HUNT, option, value)
