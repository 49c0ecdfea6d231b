"""Each check of the hunt fails on a fault, planted or torch's own, and passes without."""

import importlib.metadata

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("fsdp hunt"),
    pytest.mark.skipif(
        not importlib.metadata.version("torch").startswith("2.13.0"),
        reason="the faults are planted in, or belong to, torch 2.13.0",
    ),
]

SECONDS = 120
PLANT = """
import torch, torch.distributed as dist
from torch.distributed import fsdp, optim
from torch.distributed.checkpoint import state_dict
from torch.nn.parallel import DistributedDataParallel as DDP

def fix():
    real = {target}
    def faulty(*args, **keywords):
        {body}
    {target} = faulty
"""
GRADIENT, WEIGHTS = "a gradient is wrong", "the weights are wrong"
RESUMING = {"resume": "fresh", "optimizer": "momentum"}


@pytest.fixture(scope="module")
def runner(runner_of):
    return runner_of("fsdp")


@pytest.mark.parametrize(
    "options",
    [
        {
            "sometimes_used": "first_rank",
            "optimizer": "adam",
            "buffer": "persistent",
            "zero_redundancy": True,
        },
        {**RESUMING, "resume_as": "fsdp", "resize": "more_ranks", "ranks": 3, "async_save": True},
        {**RESUMING, "strategy": "fsdp", "state_dict": "rank0", "separate_calls": True, "meta_device": True},
        {"strategy": "hsdp", "precision": "bf16", "wrap": "blocks", "accumulation": 2, "reader": "unshard"},
        {
            "strategy": "fsdp",
            "unused": "layer",
            "reduce_unused": True,
            "weight_decay": 0.1,
            "divide_factor": 5,
        },
        {
            "strategy": "tp",
            "outer_styles": "loss_parallel",
            "evaluate": "between_steps",
            "resume": "rollback",
        },
        {"strategy": "fsdp+tp", "ranks": 4, "blocks": 1, "clip": "get_total_norm"},
        {
            **RESUMING,
            "sometimes_used": "odd_steps",
            "resume": "used",
            "save_after": "no_step",
            "flatten_optimizer_state_dict": True,
        },
    ],
)
def test_sound_examples_pass(runner, options):
    outcome = runner.run(options, SECONDS)
    assert outcome.kind == "passed", outcome.evidence


@pytest.mark.parametrize(
    ("cause", "options", "target", "body"),
    [
        (GRADIENT, {}, "DDP.forward", "return args[0].module(*args[1:])"),
        (GRADIENT, {"buffer": "persistent"}, "DDP._sync_buffers", "pass"),
        (
            GRADIENT,
            {"strategy": "fsdp", "precision": "bf16", "optimizer": "adam", "divide_factor": 5},
            "fsdp.FSDPModule.set_gradient_divide_factor",
            "real(args[0], 4)",
        ),
        (
            "only some ranks have a gradient",
            {"unused": "parameter"},
            "DDP.forward",
            "args[0].module.spare_weight.grad = [None, torch.zeros(5)][dist.get_rank()]; return real(*args)",
        ),
        (
            "clipping finds a wrong norm",
            {"strategy": "fsdp", "clip": "get_total_norm"},
            "torch.nn.utils.get_total_norm",
            "return real([each.to_local() for each in args[0]])",
        ),
        (WEIGHTS, {"zero_redundancy": True}, "optim.ZeroRedundancyOptimizer._sync_params", "pass"),
        (
            WEIGHTS,
            {"zero_redundancy": True, "precision": "bf16"},
            "optim.ZeroRedundancyOptimizer._sync_params",
            "pass",
        ),
        (
            "an evaluation is wrong",
            {"evaluate": "between_steps"},
            "DDP.forward",
            "return real(*args) * (1 if torch.is_grad_enabled() else 1.1)",
        ),
        (GRADIENT, {**RESUMING, "state_dict": "full"}, "state_dict._load_model_state_dict", "pass"),
        (
            WEIGHTS,
            RESUMING,
            "state_dict._load_optim_state_dict",
            "args[2]['state']['head.bias']['momentum_buffer'].zero_(); real(*args)",
        ),
        (
            "a checkpoint loses optimizer state",
            RESUMING,
            "state_dict._load_optim_state_dict",
            "args[1][0].state.clear()",
        ),
    ],
)
def test_a_planted_fault_is_found(runner, planted, cause, options, target, body):
    outcome = runner.run(options, SECONDS, planted(PLANT.format(target=target, body=body)))
    assert (outcome.kind, outcome.cause) == ("silent", cause), outcome.evidence


@pytest.mark.parametrize(
    ("kind", "words", "options"),
    [
        ("crash", "expect_autograd_hooks_", {"static_graph": True, "accumulation": 2}),
        ("crash", "Expected device to be set", {"resume": "fresh", "state_dict": "full"}),
        ("crash", "Missing key in checkpoint", {**RESUMING, "unused": "parameter"}),
        (
            "silent",
            GRADIENT,
            {"strategy": "fsdp", "wrap": "blocks", "recompute": "reentrant", "block_order": "first_twice"},
        ),
        ("refused", "scalar parameters", {"strategy": "fsdp", "odd_parameter": "scalar"}),
    ],
)
def test_torchs_own_failures_are_told_apart(runner, kind, words, options):
    outcome = runner.run(options, SECONDS)
    assert outcome.kind == kind, outcome.evidence
    assert words in outcome.detail
