"""Which option of the fsdp hunt stands for which key of an accelerate file. That hunt has DDP too."""

from dataclasses import replace

from distrepro.configurations.accelerate_file import FSDP, PARALLELISM
from distrepro.configurations.model import Configuration, Setting
from distrepro.hunting.configurations.accelerate_plan import FP8, left_out, ranks
from distrepro.hunting.configurations.plans import Plan, Unused, Use
from distrepro.hunting.example import RANKS, Value

HUNT = ("fsdp",)

_GRIDS = ("hsdp", "fsdp+tp")
_GRID_RANKS = 4  # the fewest that give both dimensions of a mesh more than one rank
_STRATEGIES_WITH = {
    "dp_replicate_size": ("ddp", "hsdp"),
    "dp_shard_size": ("fsdp", "hsdp", "fsdp+tp"),
    "tp_size": ("tp", "fsdp+tp"),
}
_USES: dict[tuple[str, Value], Use | Unused] = {
    ("mixed_precision", "no"): Use(HUNT, "precision", "fp32"),
    ("mixed_precision", "bf16"): Use(HUNT, "precision", "bf16"),
    ("mixed_precision", "fp16"): Use(HUNT, "precision", "fp16", "ran without a loss scaler"),
    ("mixed_precision", "fp8"): FP8,
    (FSDP + "reshard_after_forward", True): Use(HUNT, "reshard_after_forward", True),
    (FSDP + "reshard_after_forward", False): Use(HUNT, "reshard_after_forward", False),
    (FSDP + "auto_wrap_policy", "NO_WRAP"): Use(HUNT, "wrap", "root"),
    (FSDP + "auto_wrap_policy", "TRANSFORMER_BASED_WRAP"): Use(HUNT, "wrap", "blocks"),
    (FSDP + "auto_wrap_policy", "SIZE_BASED_WRAP"): Use(
        HUNT, "wrap", "layers", "ran with every layer wrapped"
    ),
    (FSDP + "state_dict_type", "SHARDED_STATE_DICT"): Use(HUNT, "state_dict", "sharded"),
    (FSDP + "state_dict_type", "FULL_STATE_DICT"): Use(HUNT, "state_dict", "rank0"),
    (FSDP + "offload_params", False): Use(HUNT, "offload", False),
    (FSDP + "offload_params", True): Use(HUNT, "offload", True, "ran where the device is the CPU too"),
    (FSDP + "activation_checkpointing", False): Use(HUNT, "checkpoint_wrapper", False),
    (FSDP + "activation_checkpointing", True): Use(HUNT, "checkpoint_wrapper", True),
}


def plan_for(configuration: Configuration) -> Plan:
    if configuration.get("distributed_type") != "FSDP":
        plan = _plan((*HUNT, "accelerate"), _strategy(configuration, "ddp"), configuration)
        remark = "torch itself trained, with the settings that accelerate would give it."
        return replace(plan, remark=f"{remark} Only the accelerate hunt, of loaders, runs accelerate.")
    if configuration.get(FSDP + "version", 1) == 1:
        return _in_place_of_fsdp1(configuration)
    plan = _plan(HUNT, _strategy(configuration, "fsdp"), configuration)
    remark = "torch itself ran, with the settings that accelerate would give it. accelerate did not run."
    return replace(plan, remark=remark)


def _plan(hunts: tuple[str, ...], strategy: str, configuration: Configuration) -> Plan:
    # The script sets the accumulation, and accelerate reshards unless it is told not to.
    implied = [
        Use(HUNT, "strategy", strategy),
        Use(HUNT, "accumulation"),
        Use(HUNT, "reshard_after_forward", True),
    ]
    if strategy in _GRIDS:
        implied.append(Use(HUNT, RANKS, _GRID_RANKS))
    if configuration.get("mixed_precision") == "fp8":
        implied.append(Use(HUNT, "precision", "bf16"))
    return Plan(hunts, {each: _use_of(each, hunts, strategy) for each in configuration.settings}, implied)


def _in_place_of_fsdp1(configuration: Configuration) -> Plan:
    """FSDP2 runs as near to it as it can, and nothing counts as exercised."""
    words = (configuration.get(FSDP + key) for key in ("reshard_after_forward", "sharding_strategy"))
    sharding = next((word for word in words if isinstance(word, str)), "FULL_SHARD")
    near = _plan(HUNT, "hsdp" if sharding.startswith("HYBRID") else "fsdp", configuration)
    uses = {setting: use for setting, use in near.uses.items() if isinstance(use, Use)}
    reshards = Use(HUNT, "reshard_after_forward", sharding in ("FULL_SHARD", "HYBRID_SHARD"))
    return Plan(
        HUNT,
        near.uses | dict.fromkeys(uses, Unused("FSDP1 did not run")),
        [*near.implied, reshards, *uses.values()],
        remark="torch's FSDP2 ran in place of FSDP1, without accelerate, so any candidate is FSDP2's.",
        untried="it asks for FSDP1, which needs a GPU. FSDP2 is `fsdp_version: 2`",
    )


def _strategy(configuration: Configuration, usual: str) -> str:
    replicates, shards, splits = (configuration.get(PARALLELISM + name, 1) != 1 for name in _STRATEGIES_WITH)
    if splits:
        return "fsdp+tp" if shards else "tp"
    if replicates:
        return "hsdp" if shards else "ddp"
    return usual


def _use_of(setting: Setting, hunts: tuple[str, ...], strategy: str) -> Use | Unused:
    key, value = setting.key, setting.value
    if value is None or setting.ignored:
        return left_out(setting)
    if key == "distributed_type":
        return Use(HUNT, "strategy", strategy, f"ran as torch's {strategy}, without accelerate")
    if key == FSDP + "version":
        shards = strategy not in ("ddp", "tp")
        return Use(HUNT, "strategy", strategy) if shards else Unused("this mesh shards nothing")
    if key == "num_processes" and strategy in _GRIDS:
        return Use(HUNT, RANKS, _GRID_RANKS, "" if value == _GRID_RANKS else f"ran as {_GRID_RANKS}")
    if key == "num_processes":
        return ranks(hunts, value)
    if key.startswith(PARALLELISM):
        return _dimension(key.removeprefix(PARALLELISM), value, strategy)
    if (key, value) in _USES:
        return _USES[key, value]
    is_known = any(key == known for known, _ in _USES)
    return Unused("only FSDP1 has this value") if is_known else left_out(setting)


def _dimension(name: str, size: Value, strategy: str) -> Use | Unused:
    if name not in _STRATEGIES_WITH:
        return Unused("the hunt has no context or sequence parallelism")
    if (size != 1) != (strategy in _STRATEGIES_WITH[name]):
        return Unused(f"the hunt's mesh differs: it ran {strategy}")
    if size == 1 or (size == 2 and strategy in _GRIDS):
        return Use(HUNT, "strategy", strategy)
    return Use(HUNT, "strategy", strategy, "ran as 2" if strategy in _GRIDS else "ran as the number of ranks")
