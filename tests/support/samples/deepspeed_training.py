"""DeepSpeed in rank tests, sound and with planted faults."""

import os

import deepspeed
import pytest
import torch

from distrepro.invariants import (
    assert_replicas_agree,
    assert_resume_matches,
    assert_training_matches_reference,
)
from distrepro.invariants.training.models import full_weights

pytestmark = pytest.mark.ranks(2, framework="deepspeed")
AT_IMPORT = os.environ.get("DS_ACCELERATOR")


def test_start(world_size):
    assert AT_IMPORT == "cpu"
    assert deepspeed.comm.get_world_size() == world_size
    assert deepspeed.comm.comm.cdb.shm_comm_op is None


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
    model[0].bias.requires_grad_(False)
    return model


def loss(model, batch):
    return (model(batch.to(next(model.parameters()).dtype)).float() - 1).square().mean()


def sgd(model):
    """Steps so small that bf16 weights do not show them."""
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1e-3, momentum=0.9)


def new_engine(model, stage, bf16=False, optimizer=None, settings=(), **zero):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 256,
            "allgather_bucket_size": 256,
            **zero,
        },
    }
    return deepspeed.initialize(
        model=model, optimizer=optimizer or sgd(model), config=config | dict(settings)
    )[0]


@pytest.mark.parametrize(
    ("stage", "precision", "fault"),
    [
        *((stage, precision, "sound") for stage in (1, 2, 3) for precision in ("fp32", "bf16")),
        (0, "fp32", "sound"),
        (1, "fp32", "sum"),
        (2, "bf16", "sum"),
        (2, "fp32", "means"),
        (3, "fp32", "lost"),
        (3, "bf16", "late"),
    ],
)
def test_training(stage, precision, fault, rank):
    torch.manual_seed(rank)
    steps = [[torch.randn(rows + 2 * rank, 4) for rows in (1, 3)] for _ in range(3)]

    def train(model):
        engine = new_engine(model, stage, precision == "bf16")
        for number, step in enumerate(steps):
            for index, batch in enumerate(step if fault != "late" or number != 2 else []):
                is_lost = fault == "lost" and number == index == 1
                share = 1 if fault == "means" else len(batch) / 3 * (2 if fault == "sum" else not is_lost)
                engine.backward(loss(engine, batch) * share)
                engine.step()
            yield engine

    dtype = torch.bfloat16 if precision == "bf16" else None
    assert_training_matches_reference(new_model(), steps, loss, train, optimizer=sgd, dtype=dtype)


def test_resume_on_one_rank():
    def uninterrupted(folder):
        engine = new_engine(new_model(), 0)
        torch.nn.init.ones_(engine.module[0].weight)
        engine.save_checkpoint(folder)
        return full_weights(engine)

    def resumed(folder):
        engine = new_engine(new_model(), 0)
        assert engine.world_size == 1
        engine.load_checkpoint(str(folder))
        return full_weights(engine)

    assert_resume_matches(uninterrupted, resumed, world_size=1)


def stepped_at_stage_3(steps):
    """The biases are small enough to stay whole."""
    engine = new_engine(new_model(), 3, stage3_param_persistence_threshold=8)
    for _ in range(2 * steps):
        engine.backward(loss(engine, torch.ones(1, 4)))
        engine.step()
    return engine


def test_partitioned_values_are_gathered_or_refused():
    engine = stepped_at_stage_3(1)
    for value in (engine, engine.module, engine.parameters(), dict(engine.named_parameters())):
        assert_replicas_agree(value)
    for value in (engine.module.state_dict(), [weight.detach().numpy() for weight in engine.parameters()]):
        with pytest.raises(ValueError, match="as ZeRO-3 leaves a parameter"):
            assert_replicas_agree(value)
    with pytest.raises(ValueError, match="has nothing to compare"):
        assert_replicas_agree([weight.grad for weight in engine.parameters()])


def test_resume_that_loads_nothing_at_stage_3():
    def result(steps):
        engine = stepped_at_stage_3(steps)
        return [engine.module[0].weight, engine, engine.optimizer]

    assert_resume_matches(lambda _: result(1), lambda _: result(1))
    with pytest.raises(AssertionError, match=r"rank 0: \[0\]\[0\] is \["):
        assert_resume_matches(lambda _: result(2), lambda _: result(1))


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (1, "bf16"), (2, "fp16"), (3, "fp32")])
@pytest.mark.ranks(2, framework="deepspeed", shared=True)
def test_adam_with_clipping_and_dropout(stage, precision, rank, monkeypatch):
    monkeypatch.setattr(type(deepspeed.get_accelerator()), "is_fp16_supported", lambda self: True)
    torch.manual_seed(rank)
    steps = [[torch.randn(3, 4) for _ in range(2)] for _ in range(2)]

    def adam(model, rate=1e-2):
        return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=rate)

    def check(factor, rate):
        def train(model):
            settings = {"gradient_clipping": 0.1, "fp16": {"enabled": precision == "fp16", "loss_scale": 64}}
            engine = new_engine(model, stage, precision == "bf16", adam(model, rate), settings)
            for step in steps:
                for batch in step:
                    engine.backward(loss(engine, batch) * factor)
                    engine.step()
                yield engine

        model = new_model().insert(1, torch.nn.Dropout(0.2))
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        assert_training_matches_reference(
            model, steps, loss, train, optimizer=adam, max_grad_norm=0.1, dtype=dtype
        )

    check(1, 1e-2)
    with pytest.raises(AssertionError, match=r"the gradient of 0.weight is 2 times.*the learning rate of"):
        check(2, 1.001e-2)
