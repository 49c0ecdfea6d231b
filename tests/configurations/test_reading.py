import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distrepro.configurations import accelerate_file, deepspeed_file
from distrepro.errors import UserError
from distrepro.hunting.configurations.planning import plan_for

DEEPSPEED = "distributed_type: DEEPSPEED\n"
FSDP = "distributed_type: FSDP\n"
NESTING = DEEPSPEED + "deepspeed_config:\n  deepspeed_config_file: {}\n"
STAGE = "zero_optimization.stage"


def values(configuration):
    return {each.key: each.value for each in configuration.settings if each.is_checked and not each.ignored}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["ds.json", "ds"])
def test_deepspeed_takes_hjson(read, encoding, name):
    text = """// as DeepSpeed reads it\r
    {"zero_optimization": {"stage": 2, reduce_bucket_size: 5e8, "overlap_comm": "true",},  # bare key\r
     /* Größe */ "gradient_clipping": "auto",
     "optimizer": {"type": "AdamW"}
    }"""
    assert values(read(text, name, encoding)) == {
        STAGE: 2,
        "zero_optimization.reduce_bucket_size": 500_000_000,
        "zero_optimization.overlap_comm": True,
        "gradient_clipping": "auto",
        "optimizer.type": "adamw",
    }


@pytest.mark.parametrize(
    ("content", "key", "value"),
    [
        ({"zero_optimization": True}, STAGE, 1),
        ({"zero_optimization": {"stage": 3.0}}, STAGE, 3),
        ({"zero_optimization": {"cpu_offload": True}}, "zero_optimization.offload_optimizer.device", "cpu"),
        ({"zero_optimization": {"stage3_max_reuse_distance": 0}}, "zero_optimization.max_reuse_distance", 0),
        ({"zero_optimization": {"max_reuse_distance": "1e9"}}, "zero_optimization.max_reuse_distance", 10**9),
        ({"bfloat16": {"enabled": True}}, "bf16.enabled", True),
        ({"torch_autocast": {"dtype": "torch.bfloat16"}}, "torch_autocast.dtype", "bf16"),
        ({"fp16": {}, "zero_optimization": {"offload_param": None, "stage": 1}}, STAGE, 1),
        ("distributed_type: NO", "distributed_type", "NO"),
        ({"distributed_type": "MULTI_GPU", "num_processes": 8}, "num_processes", 8),
        (FSDP + "mixed_precision: no", "mixed_precision", "no"),
        (FSDP + "mixed_precision: 'no'", "mixed_precision", "no"),
        (FSDP + "fp16: true", "mixed_precision", "fp16"),
        (FSDP + "fp16: true\nmixed_precision: bf16", "mixed_precision", "bf16"),
        (FSDP + "num_processes: 2\nnum_processes: 4", "num_processes", 4),
        (FSDP + "fsdp_config: {fsdp_min_num_params: 5e8}", "fsdp_config.fsdp_min_num_params", 500_000_000),
        (FSDP + "fsdp_config: {sharding_strategy: 2}", "fsdp_config.fsdp_sharding_strategy", "SHARD_GRAD_OP"),
        (FSDP + "fsdp_config: {fsdp_offload_params: no}", "fsdp_config.fsdp_offload_params", False),
        (DEEPSPEED + "deepspeed_config: {zero_stage: '3'}", STAGE, 3),
        (DEEPSPEED + "x: &a {zero_stage: 1}\ndeepspeed_config: {<<: *a}", STAGE, 1),
        (DEEPSPEED + "x: &a {zero_stage: 1}\ndeepspeed_config: {zero_stage: 2, <<: *a}", STAGE, 2),
        (FSDP + "deepspeed_config: {zero_stage: 3}", STAGE, None),
        (DEEPSPEED + "zero_optimization: {stage: 3}", STAGE, None),
        ({"train_batch_size": 8, STAGE: 3}, STAGE, None),
    ],
)
def test_spellings(read, content, key, value):
    found = read(content).get(key)
    assert (found, type(found)) == (value, type(value))


def test_a_nested_file_is_looked_for_where_accelerate_looks_and_then_beside(read):
    read({"zero_optimization": {"stage": 1}}, "jobs/ds.json")
    beside = read(NESTING.format("ds.json"), "jobs/job.yaml")
    assert (beside.nested, beside.get(STAGE)) == (Path("jobs/ds.json"), 1)
    read({"zero_optimization": {"stage": 2}}, "ds.json")
    here = read(NESTING.format("ds.json") + "  zero_stage: 3\nmixed_precision: bf16", "jobs/job.yaml")
    assert (here.nested, here.get(STAGE)) == (Path("ds.json"), 2)
    refused = [each.name for each in here.settings if "refuses it beside" in each.ignored]
    assert refused == ["deepspeed_config.zero_stage", "mixed_precision"]


def test_a_nested_file_must_be_a_deepspeed_file(read):
    os.mkfifo("pipe")
    Path("bad.json").write_text('{"zero_optimization": {"stage": 7}}')
    for name, message in {
        "missing.json": "job.yaml:3: .* names missing.json, and there is no such file",
        "pipe": "no such file",
        '"a\\0b"': "no such file",
        "job.yaml": "job.yaml:3: .* must name a JSON file with zero_optimization",
        "[a]": "must be a path",
        "bad.json": "bad.json: zero_optimization.stage must be",
    }.items():
        with pytest.raises(UserError, match=message):
            read(NESTING.format(name))


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 15))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 99))
JSON_ERRORS = {
    '{"zero_optimization": {"stage": "two"}}': 'stage must be a whole number from 0 to 3, not "two"',
    '{"zero_optimization": {"stage": 4}}': "zero_optimization.stage must be",
    '{"zero_optimization": {"stage": true}}': "zero_optimization.stage must be",
    '{"zero_optimization": {"stage": {"a": 1}}}': "zero_optimization.stage must be .*, not a table",
    '{"zero_optimization": {"stage": [1]}}': "not a list",
    '{"zero_optimization": 2}': "zero_optimization must be a table",
    '{"zero_optimization": {"offload_param": "cpu"}}': "offload_param must be a table",
    '{"zero_optimization": {"offload_param": {"device": "gpu"}}}': "device must be one of none, cpu, nvme",
    '{"zero_optimization": {"cpu_offload": false, "offload_optimizer": {"device": "cpu"}}}': "contradicts",
    '{"prescale_gradients": "false"}': "prescale_gradients must be true or false",
    '{"gradient_accumulation_steps": 0}': "gradient_accumulation_steps must be",
    '{"gradient_accumulation_steps": 1.5}': "gradient_accumulation_steps must be",
    '{"gradient_clipping": NaN}': "gradient_clipping must be",
    '{"gradient_clipping": 1e999}': "gradient_clipping must be",
    '{"gradient_clipping": 1e999,}': "too large",
    '{"gradient_clipping": ' + "9" * 5000 + "}": "too large",
    '{"fp16": {"enabled": true}, "bf16": {"enabled": true}}': "both true",
    '{"bf16": {"enabled": true, "enabled": false}}': "bf16.enabled is given twice",
    '{"bf16": {\n"enabled": True,\n}}': 'bf16.enabled must be true or false, not "True,"',
    '{\n"bf16": {\n"enabled" true}}': "ds.json:3: not valid JSON",
    '{"bf16": {"enabled": true}': "ds.json:1: not valid JSON",
    "{/* no end": "does not end",
    '{"name": "another tool"}': "neither an accelerate file",
    "[1]": "has no settings",
    "": "has no settings",
    '{"a":' * 30 + "1" + "}" * 30: "limit of 20 levels",
    "[" * 50_000: "limit of 20 levels",
    " " * 100_001: "limit of 100,000 characters",
    "{a: n" + "," * 20_000: "limit of 10,000 characters",
}
YAML_ERRORS = {
    FSDP + "mixed_precision: bf32": "job.yaml:2: mixed_precision must be one of no, fp16, bf16, fp8",
    FSDP + "fsdp_config:\n  fsdp_version: 3": "job.yaml:3: fsdp_config.fsdp_version must be",
    FSDP + "num_processes: auto": "job.yaml:2: num_processes must be",
    FSDP + "fsdp_config:\n\tfsdp_version: 2": "job.yaml:3: not valid YAML",
    FSDP + "---\n" + FSDP: "job.yaml:2: not valid YAML",
    FSDP + "[a]: 1": "job.yaml:2: a key must be a name",
    FSDP + "<<: 1": "job.yaml:2: << must name",
    FSDP + "a: \x07": "not valid YAML",
    FSDP + 'a: "\\UFFFFFFFF"': "not valid YAML",
    DEEPSPEED + "deepspeed_config: ds.json": "job.yaml:2: deepspeed_config must be a table",
    "distributed_type: DDP": "job.yaml:1: distributed_type must be one of",
    "compute_environment: LOCAL_MACHINE": "distributed_type is missing",
    "gradient_accumulation_steps: 4": "neither an accelerate file",
    "# nothing": "has no settings",
    FSDP + "a: &a [*a]": "limit of 20 levels",
    FSDP + ALIASES: "limit of 5,000",
    MERGES: "limit of 5,000",
}


@pytest.mark.parametrize(("name", "errors"), [("ds.json", JSON_ERRORS), ("job.yaml", YAML_ERRORS)])
def test_what_cannot_be_understood(read, name, errors):
    for text, message in errors.items():
        with pytest.raises(UserError, match=message):
            read(text, name)


def test_only_checked_values_are_kept(read):
    found = read({"train_batch_size": 4, "comet": {"api_key": "s3cret"}, "zero_optimization": {"reflow": {}}})
    assert [each.name for each in found.settings] == [
        "train_batch_size",
        "comet.api_key",
        "zero_optimization.reflow",  # an empty table turns that on
    ]
    assert "s3cret" not in repr(found)


WORDS = ["auto", "cpu", "nvme", "no", "bf16", "fp8", "Adam", "FULL_SHARD", "NO_WRAP", "1", "", [], {}, None]
SCALARS = st.sampled_from([*WORDS, True, False, -1, 0, 1, 2, 3, 0.5, 1e9])


@pytest.mark.parametrize("kind", [None, "DEEPSPEED", "FSDP", "MULTI_GPU"])
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_file_is_refused_or_each_of_its_settings_has_a_fate(read, kind, data):
    names = st.sampled_from((accelerate_file if kind else deepspeed_file).SPELLINGS)
    content = {"distributed_type": kind} if kind else {"train_batch_size": 2}
    for name, value in data.draw(st.dictionaries(names, SCALARS, max_size=2)).items():
        for key in reversed(name.split(".")):
            value = {key: value}
        content |= value
    with contextlib.suppress(UserError):
        configuration = read(content)
        assert list(plan_for(configuration).uses) == list(configuration.settings)
