import pytest

from distrepro.hunting.configurations.planning import plan_for
from distrepro.hunting.configurations.plans import Open, Plan, Unused, Use, fitted
from distrepro.hunting.example import Option

VARIED = Open.VARIED
DEEPSPEED = "distributed_type: DEEPSPEED\n"
FSDP2 = "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}\n"


def zero(**keys):
    return {"zero_optimization": keys}


def mesh(**sizes):
    lines = [f"  parallelism_config_{name}_size: {size}\n" for name, size in sizes.items()]
    return FSDP2 + "parallelism_config:\n" + "".join(lines)


def wanted(plan):
    return {use.option: use.value for use in (*plan.implied, *plan.uses.values()) if isinstance(use, Use)}


def reasons(plan):
    return {setting.name: fate.reason for setting, fate in plan.uses.items() if isinstance(fate, Unused)}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (zero(stage=1, overlap_comm=True), {"stage": 1, "overlap_comm": True, "reduce_bucket_size": VARIED}),
        (zero(stage3_max_live_parameters=0), {"stage3_max_live_parameters": 0}),
        (zero(max_live_parameters=1e9), {"stage3_max_live_parameters": VARIED}),
        ({"gradient_clipping": 1}, {"gradient_clipping": 0.3}),
        ({"gradient_clipping": 0}, {"gradient_clipping": 0}),
        (
            {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2},
            {"gradient_accumulation_steps": VARIED},
        ),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}, {"fp16": VARIED, "bf16": VARIED}),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": True}}, {"fp16": False, "bf16": True}),
        ({"optimizer": {"type": "adamw"}}, {"optimizer_type": "AdamW"}),
        (DEEPSPEED, {"stage": 2, "gradient_accumulation_steps": VARIED}),
        (DEEPSPEED + "mixed_precision: bf16\nnum_processes: 2", {"bf16": True, "ranks": 2}),
        (DEEPSPEED + "num_processes: 64\ndeepspeed_config: {zero_stage: 3}", {"ranks": VARIED, "stage": 3}),
        (DEEPSPEED + "deepspeed_config: {zero3_init_flag: false}", {"zero_init": False}),
        ("distributed_type: MULTI_GPU\nmixed_precision: no", {"strategy": "ddp", "precision": "fp32"}),
        (FSDP2, {"strategy": "fsdp", "reshard_after_forward": True, "accumulation": VARIED}),
        (mesh(dp_replicate=2, dp_shard=8), {"strategy": "hsdp", "ranks": 4}),
        (mesh(dp_shard=2, tp=2), {"strategy": "fsdp+tp", "ranks": 4}),
        (mesh(dp_shard=1, tp=4), {"strategy": "tp"}),
    ],
)
def test_options_that_a_file_asks_for(read, content, expected):
    assert expected.items() <= wanted(plan_for(read(content))).items()


@pytest.mark.parametrize(
    ("content", "name", "reason"),
    [
        (
            zero(offload_param={"device": "nvme"}),
            "zero_optimization.offload_param.device",
            "NVMe does not run",
        ),
        (zero(zero_quantized_gradients=True), "zero_optimization.zero_quantized_gradients", "GPU kernels"),
        (zero(overlap_com=True), "zero_optimization.overlap_com", "did you mean overlap_comm?"),
        ({**zero(stage=1), "compile": {"deepcompile": True}}, "compile.deepcompile", "compiles nothing"),
        ({"optimizer": {"type": "OneBitAdam"}}, "optimizer.type", "in its place"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "optimizer.type", "adam_w_mode"),
        ({"torch_autocast": {"enabled": True, "dtype": "fp16"}}, "torch_autocast.dtype", "in its place"),
        (DEEPSPEED + "mixed_precision: fp8", "mixed_precision", "bf16 ran in its place"),
        (
            DEEPSPEED + "deepspeed_config: {offload_param_device: nvme}",
            "deepspeed_config.offload_param_device",
            "NVMe",
        ),
        (FSDP2 + "num_machines: 4", "num_machines", "this machine"),
        (FSDP2 + "dynamo_backend: INDUCTOR", "dynamo_backend", "compiles nothing"),
        (mesh(cp=2), "parallelism_config.parallelism_config_cp_size", "no context"),
        (
            mesh(dp_replicate=2, dp_shard=2, tp=2),
            "parallelism_config.parallelism_config_dp_replicate_size",
            "differs",
        ),
    ],
)
def test_what_cannot_run_is_named(read, content, name, reason):
    assert reason in reasons(plan_for(read(content)))[name]


def test_nothing_counts_as_exercised_for_fsdp1(read):
    configuration = read(
        "distributed_type: FSDP\nmixed_precision: bf16\nfsdp_config: {fsdp_sharding_strategy: 2}"
    )
    plan = plan_for(configuration)
    assert "FSDP1" in plan.untried
    assert len(reasons(plan)) == len(configuration.settings)
    assert {"precision": "bf16", "reshard_after_forward": False}.items() <= wanted(plan).items()


def test_a_setting_is_held_at_its_first_value_unless_the_file_speaks():
    options = {name: Option(1, 2, 3, setting=True) for name in ("silent", "open", "given", "elsewhere")}
    uses = [Use(("a",), "open"), Use(("a",), "given", 64), Use(("b",), "elsewhere", 2)]
    held = Plan(implied=uses).hold("a", {**options, "model": Option(False, True)})
    assert held == {"silent": 1, "given": 3, "elsewhere": 1}


@pytest.mark.parametrize(
    ("value", "option", "expected"),
    [
        (1, Option(0, 128), 128),
        (0, Option(0, 128), 0),
        (1.0, Option(0, 128, 1), 1),
        (2, Option(0, 128, 1), 128),
        (100, Option(1000, 1), 1000),
        (0, Option(2000, 1, 100), 1),
        (True, Option(False, True, chance=0), Open.NOT_OFFERED),
        (False, Option(False, True, chance=0), False),
        (8, Option(1, 2, chance=0), Open.NOT_OFFERED),
        ("/some/path", Option(None, "fp32"), Open.NOT_OFFERED),
    ],
)
def test_only_the_hunts_own_values_are_held(value, option, expected):
    assert fitted(value, option) == expected
