"""Which values of a file are certain enough to rule a bug out."""

import json

import pytest

from distrepro.audit.triggers import certain_values
from distrepro.configurations.deepspeed_file import DECIDABLE, values_of
from distrepro.configurations.reading import read_configuration

STAGE, OFFLOAD = "zero_optimization.stage", "zero_optimization.offload_optimizer.device"
FETCH, BF16 = "zero_optimization.use_all_reduce_for_fetch_params", "bf16.enabled"
OPEN = "not certain"
ACCELERATE = "distributed_type: DEEPSPEED\nmixed_precision: 'no'\ndeepspeed_config:\n"


def value_in(path, key):
    return certain_values(read_configuration(path)).get(key, OPEN)


def zero(**settings):
    return {"zero_optimization": settings}


@pytest.mark.parametrize(
    ("settings", "key", "expected"),
    [
        (zero(stage=2), STAGE, 2),
        (zero(stage="2"), STAGE, 2),
        (zero(stage="auto"), STAGE, OPEN),
        (zero(stage=None), STAGE, OPEN),
        ({"train_batch_size": 8}, STAGE, 0),
        ({"zero_optimization": True}, STAGE, 1),
        ({"zero_optimization": "auto"}, OFFLOAD, OPEN),
        ({**zero(stage=2), "autotuning": {"enabled": True}}, STAGE, OPEN),
        (zero(stage=2), OFFLOAD, "none"),
        (zero(cpu_offload=True), OFFLOAD, "cpu"),
        (zero(cpu_offload="auto"), OFFLOAD, OPEN),
        (zero(offload_optimizer={"device": "auto"}), OFFLOAD, OPEN),
        (zero(stage3_use_all_reduce_for_fetch_params=True), FETCH, True),
        (zero(stage=3), FETCH, False),
        (zero(stage=3), "zero_optimization.overlap_comm", None),
        (zero(stage=2), BF16, OPEN),
        ({"bf16": {"enabled": False}}, BF16, False),
        ({"bf16": {"enabled": "false"}}, BF16, OPEN),
        ({"bfloat16": {"enabled": True}}, BF16, True),
        ({"fp16": {"enabled": True}}, BF16, False),
        ({"fp16": {"enabled": "auto"}}, BF16, OPEN),
        ({"bf16": {"enabled": True}}, "fp16.enabled", False),
        ({"bf16": {"enabled": "auto"}}, "fp16.enabled", OPEN),
        ({"bf16": {"enabled": True}}, "bf16.immediate_grad_update", OPEN),
        ({"data_types": {"grad_accum_dtype": "float32"}}, "data_types.grad_accum_dtype", "fp32"),
    ],
)
def test_a_deepspeed_file(write, settings, key, expected):
    assert repr(value_in(write("ds.json", json.dumps(settings)), key)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        (ACCELERATE + "  zero_stage: 2", STAGE, 2),
        (ACCELERATE + "  offload_optimizer_device: none", OFFLOAD, "none"),
        (ACCELERATE + "  offload_optimizer_device: none", STAGE, OPEN),
        (ACCELERATE + "  zero_stage: 2", OFFLOAD, OPEN),
        (ACCELERATE + "  zero_stage: 2", BF16, OPEN),
        (ACCELERATE + "  deepspeed_config_file: ds.json\n  zero_stage: 2", STAGE, 3),
        (ACCELERATE + "  deepspeed_config_file: ds.json", OFFLOAD, "none"),
        (ACCELERATE.replace("DEEPSPEED", "FSDP") + "  zero_stage: 2", STAGE, OPEN),
    ],
)
def test_an_accelerate_file(write, text, key, expected):
    write("ds.json", json.dumps(zero(stage=3)))
    assert value_in(write("accelerate.yaml", text), key) == expected


@pytest.mark.parametrize("name", DECIDABLE)
def test_every_value_that_a_case_may_declare_is_read_from_a_file(write, name):
    for value in values_of(name):
        settings = value
        for level in reversed(name.split(".")):
            settings = {level: settings}
        text = json.dumps({"train_batch_size": 8} if value is None else settings)
        assert repr(value_in(write("ds.json", text), name)) == repr(value)
