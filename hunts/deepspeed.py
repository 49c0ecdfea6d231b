"""Trains a tiny model with DeepSpeed for three steps, and holds it against one process on all the data.

It varies the configuration, the model, the calls that make a step, checkpoints, and how results are read.
"""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal

from distrepro.cases import NotOffered
from distrepro.hunting.example import Example, Option
from distrepro.invariants.reference import full_weights
from distrepro_hunts import _deepspeed_readers as readers
from distrepro_hunts._deepspeed_expected import Expected
from distrepro_hunts._deepspeed_optimizers import has_schedule, optimizer_arguments
from distrepro_hunts._deepspeed_settings import (
    SETTINGS,
    configuration,
    dtype_of,
    uses_bf16_optimizer,
    value_of,
)
from distrepro_hunts._models import MODEL_OPTIONS, ROWS, Batch, Block, batch_for, build_model, loss_of

OPTIONS = {
    **{name: setting.option for name, setting in SETTINGS.items()},
    "ranks": Option(2, 3, chance=0.2),
    **MODEL_OPTIONS,
    # How the model is handed over.
    "zero_init": Option(False, True),
    "ranks_start_apart": Option(False, True),
    "optimizer_holds_frozen": Option(False, True),
    "leaf_modules": Option(False, True),
    "recompute_with": Option("torch", "deepspeed"),
    # The calls of a step.
    "accumulation": Option("counted_by_engine", "boundary", "boundary_twice_as_late", "summed_losses"),
    "no_sync": Option(False, True, chance=0.2),
    "coalesce_grad_reduction": Option(False, True, chance=0.2),
    "backward": Option("engine", "scaled_by_caller", "retain_graph"),
    "backward_on_tensor": Option(False, True, chance=0.15),
    "gradient_writer": Option(
        None, "safe_set_full_grad", "safe_update_full_grad_vectorized", "safe_set_local_grad", chance=0.1
    ),
    "overflow": Option(False, True),
    "batch_size_grows": Option(False, True, chance=0.1),
    # Calls that must change nothing.
    "evaluation": Option(None, "between_steps", "within_steps", "with_gradients_enabled"),
    "housekeeping": Option(None, "zero_grad", "empty_partition_cache", "offload_states", chance=0.2),
    # Checkpoints.
    "resume": Option(False, True, chance=0.35),
    "saved_after": Option(1, 0, 2),
    "load": Option("everything", "module_only", "no_optimizer_states", "universal"),
    "rolls_back": Option(False, True),
    "zero_to_fp32": Option(None, "at_once", "lazily", chance=0.25),
    "save_16bit_model": Option(False, True, chance=0.2),
    # Readers, besides the module's own weights.
    "reads_master_weights": Option(False, True),
    "reads_gradients": Option(False, True),
    "reads_optimizer_state": Option(False, True),
    "reads_local_parts": Option(False, True),
    "reads_norm": Option(False, True),
    "gathers_together": Option(False, True),
}

REFUSALS = r"AssertionError: .* is not yet supported with ZeRO"

PRELOAD = [
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.utils.pin_memory",
    "multiprocessing.synchronize",
    "torch._subclasses.schema_check_mode",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
]

STEPS = 3
MOST_OVERFLOWS = 40  # a loss scale halves at least every other time, from 2**32 at most
WRITTEN_FACTOR = 0.5


def run(example: Example) -> None:
    training = Training(example)
    for step in range(STEPS):
        if example["resume"] and step == example["saved_after"]:
            training.resume()
        training.train(step)
    training.check_exports()


def plain_model(example: Example) -> Any:
    """Rounded, since the engine makes its master weights from the rounded ones."""
    model = build_model(example)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().copy_(tensor.detach().to(dtype_of(example)))
    return model


def start_engine(example: Example, to_load_into: bool = False, **more_config: Any) -> Any:
    config = {**configuration(example, ROWS), **more_config}
    model = plain_model(example)
    # The engine takes the first rank's parameters, and leaves buffers as they are.
    if to_load_into or (example["ranks_start_apart"] and example.rank):
        for tensor in model.state_dict().values() if to_load_into else model.parameters():
            tensor.detach().add_(1)
    if example["stage"] == 3:
        # Another layout is made from a layer's weight, which `zero.Init` has partitioned by then.
        if example["layout"] == "contiguous" and example["zero_init"]:
            model = partitioned_from_the_start(example, model, config)
        if example["leaf_modules"]:
            deepspeed.utils.set_z3_leaf_modules(model, [Block])
    if example["recompute"] and example["recompute_with"] == "deepspeed":
        name = "checkpoint" if example["recompute"] == "reentrant" else "non_reentrant_checkpoint"
        model.recomputed = getattr(deepspeed.checkpointing, name)
    arguments = optimizer_arguments(example, model, config)
    return deepspeed.initialize(model=model, config=config, **arguments)[0]


def partitioned_from_the_start(example: Example, source: Any, config: dict[str, Any]) -> Any:
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = build_model(example)
    for weight, values in zip(model.parameters(), source.parameters(), strict=True):
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            if example.rank == 0:
                weight.detach().copy_(values.detach())
    for buffer, values in zip(model.buffers(), source.buffers(), strict=True):
        buffer.copy_(values)
    return model


def offered(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise NotOffered(f"this release has no {name}")
    return getattr(owner, name)


class Training:
    """An engine and what is expected of it, which take each step together."""

    def __init__(self, example: Example) -> None:
        self.example, self.stage = example, example["stage"]
        self.is_managed = example["managed_gradient_accumulation"]
        self.accumulation = self._choose_accumulation()
        # Only ZeRO documents these calls, and an unmanaged engine has not reduced its gradients yet.
        self.offers_gradients = self.stage > 0 and self.is_managed
        self.writer = example["gradient_writer"] if self.offers_gradients else None
        if self.writer == "safe_set_local_grad" and self.stage < 3:
            raise NotOffered("only ZeRO-3 has local gradients")
        self.engine = start_engine(example)
        self.expected = self._expect(plain_model(example))
        self.micro_steps = example["gradient_accumulation_steps"]
        self.history = ""  # for messages

    def _choose_accumulation(self) -> str:
        example = self.example
        if not self.is_managed:
            return "unmanaged"
        if self.stage < 2 and example["no_sync"]:
            return "no_sync"
        is_one_block = self.stage > 0 and example["gradient_accumulation_steps"] == 1
        if is_one_block and not uses_bf16_optimizer(example) and example["coalesce_grad_reduction"]:
            offered(deepspeed.DeepSpeedEngine, "coalesce_grad_reduction")
            return "coalesce_grad_reduction"
        return str(example["accumulation"])

    def _expect(self, model: Any, coarse: bool = False) -> Expected:
        example = self.example
        clipping = example["gradient_clipping"]
        if clipping is None:  # the default differs by release
            clipping = self.engine.gradient_clipping()
        factor = example.world_size if value_of(example, "gradient_allreduce_op") == "sum" else 1
        return Expected(example, model, clipping, factor * (WRITTEN_FACTOR if self.writer else 1), coarse)

    # A step.

    def train(self, step: int) -> None:
        example, engine = self.example, self.engine
        # The engine counts micro-batches from its start, so the size changes where both counts divide that.
        may_grow = step == 2 and self.accumulation == "counted_by_engine" and not example["resume"]
        if may_grow and example["batch_size_grows"]:
            self.micro_steps *= 2
            engine.set_train_batch_size(self.micro_steps * ROWS * example.world_size)
        is_scaled = example["fp16"] and not example["loss_scale"]
        if step == 1 and (is_scaled or value_of(example, "check_grad_overflow")) and example["overflow"]:
            self._take_step(STEPS, overflows=True)
            assert not engine.was_step_applied(), "a step with an infinite gradient is applied"
        for _ in range(MOST_OVERFLOWS if is_scaled else 1):
            gradients = self._take_step(step)
            if engine.was_step_applied():
                break
        assert engine.was_step_applied(), f"a step is not applied{self.history}: step {step + 1}"
        self.expected.step(
            [batch for rank in range(example.world_size) for batch in self._batches(step, rank)]
        )
        self._check_weights()
        self._check_readers(gradients)
        if step < STEPS - 1:
            self._between_steps()

    def _batches(self, step: int, rank: int) -> list[Batch]:
        count = self.micro_steps * self._passes()
        dtype = dtype_of(self.example)
        return [batch_for(self.example, step, index, rank, dtype=dtype) for index in range(count)]

    def _passes(self) -> int:
        """The forward passes for each micro-batch that the configuration counts."""
        return 1 if self.accumulation in ("counted_by_engine", "boundary", "unmanaged") else 2

    def _take_step(self, step: int, overflows: bool = False) -> readers.Tensors | None:
        """Returns the step's gradients, where the example reads them."""
        example, engine = self.example, self.engine
        batches = self._batches(step, example.rank)
        is_spoiled = overflows and example.rank == example.world_size - 1

        def forward(index: int) -> torch.Tensor:
            if (
                index == 1
                and self.accumulation != "summed_losses"
                and example["evaluation"] == "within_steps"
            ):
                self._evaluate(checks=False)
            factor = float("inf") if is_spoiled and index == 0 else 1 / self._passes()
            return loss_of(engine, batches[index]) * factor

        self._accumulate(forward, len(batches))
        if self.writer:
            offered(deepspeed.utils, self.writer)
            readers.scale_gradients(engine, self.writer, WRITTEN_FACTOR)
        gradients = None
        if self.offers_gradients and example["reads_gradients"]:
            scale = engine.optimizer.loss_scale if example["fp16"] else 1
            scaled = readers.read_each(engine, self._reader("grad"))
            gradients = {name: gradient.float() / scale for name, gradient in scaled.items()}
        engine.step()
        return gradients

    def _accumulate(self, forward: Callable[[int], torch.Tensor], count: int) -> None:
        """Every call of a step but its last `engine.step()`."""
        engine, way, passes = self.engine, self.accumulation, self._passes()
        if way.startswith("boundary"):
            for index in range(count):
                engine.set_gradient_accumulation_boundary(index == count - 1)
                self._backward(forward(index))
        elif way in ("coalesce_grad_reduction", "unmanaged"):
            with contextlib.nullcontext() if way == "unmanaged" else engine.coalesce_grad_reduction():
                for index in range(count):
                    self._backward(forward(index))
        else:
            for first in range(0, count, passes):
                if first:
                    engine.step()
                if way == "no_sync":
                    with offered(engine, "no_sync")():
                        self._backward(forward(first))
                    self._backward(forward(first + 1))
                else:
                    self._backward(sum(map(forward, range(first, first + passes))))

    def _backward(self, loss: Any) -> None:
        if self.stage and self.example["backward_on_tensor"]:
            offered(self.engine, "scale")(loss).backward()
        elif (way := self.example["backward"]) == "scaled_by_caller":
            self.engine.backward(loss / self.micro_steps, scale_wrt_gas=False)
        else:
            self.engine.backward(loss, retain_graph=way == "retain_graph")

    def _between_steps(self) -> None:
        example, engine = self.example, self.engine
        chore = example["housekeeping"]
        if chore == "offload_states":
            if self.stage < 3 or "cpu" in (example["offload_optimizer"], example["offload_param"]):
                raise NotOffered("offload_states is for ZeRO-3 without offload")
            offered(engine, chore)()
            engine.reload_states()
        elif chore:
            getattr(engine, chore)()
        if example["evaluation"]:
            self._evaluate()

    def _evaluate(self, checks: bool = True) -> None:
        example = self.example
        batch = batch_for(example, STEPS + 1, 0, example.rank, dtype=dtype_of(example))
        self.engine.eval()
        with torch.set_grad_enabled(example["evaluation"] == "with_gradients_enabled"):
            loss = loss_of(self.engine, batch)
        self.engine.train()
        if checks:
            self.expected.check_loss(f"an evaluation's loss is wrong{self.history}", loss, batch)

    # Checks.

    def _check_weights(self) -> None:
        together = self.stage == 3 and self.example["gathers_together"]
        weights = readers.gathered_weights(self.engine) if together else full_weights(self.engine)
        self.expected.check_weights(f"the weights are wrong{self.history}", weights)

    def _reader(self, subject: str) -> str:
        is_local = self.stage == 3 and self.example["reads_local_parts"]
        return f"safe_get_{'local' if is_local else 'full'}_{subject}"

    def _check_readers(self, gradients: readers.Tensors | None) -> None:
        example, engine, expected = self.example, self.engine, self.expected
        if gradients is not None:
            expected.check_gradients(f"{self._reader('grad')} is wrong", gradients)
        if self.stage and example["reads_master_weights"]:
            reader = self._reader("fp32_param")
            expected.check_master_weights(f"{reader} is wrong", readers.read_each(engine, reader))
        if self.stage and (state := expected.optimizer_state()) and example["reads_optimizer_state"]:
            reader = self._reader("optimizer_state")
            for key, values in state.items():
                got = readers.read_each(engine, reader, key)
                expected.check_optimizer_state(f"{reader} is wrong", got, values)
        # An engine that has no use for the norm may leave it out.
        if example["reads_norm"] and (norm := engine.get_global_grad_norm()) is not None:
            expected.check_number("get_global_grad_norm is wrong", norm, expected.reference.norm)

    def check_exports(self) -> None:
        example, engine = self.example, self.engine
        if self.stage and (way := example["zero_to_fp32"]):
            state = readers.converted_checkpoint(engine, example.folder / "last", lazily=way == "lazily")
            if state is not None:
                self.expected.check_saved("zero_to_fp32's result", state)
        may_save = self.stage < 3 or example["stage3_gather_16bit_weights_on_model_save"]
        if may_save and example["save_16bit_model"]:
            state = readers.saved_16bit_model(engine, example.folder / "16bit")
            if state is not None:
                self.expected.check_saved("save_16bit_model's file", state)

    # Checkpoints.

    def resume(self) -> None:
        example, folder = self.example, self.example.folder / "resumed"
        load = example["load"]
        is_warm_start = load in ("module_only", "no_optimizer_states")
        if is_warm_start and has_schedule(example):
            raise NotOffered("it is not documented which learning rate a load without the optimizer leaves")
        steps = self.engine.global_steps
        if load == "universal" and not (self.stage and "exp_avg" in self.expected.optimizer_state()):
            raise NotOffered("a universal checkpoint needs ZeRO and Adam's state")
        self.engine.save_checkpoint(str(folder), "saved", client_state={"note": "kept"})
        torch.distributed.barrier()
        # ZeRO-3 documents that it loads only into a new engine.
        if load == "everything" and self.stage < 3 and example["rolls_back"]:
            self._take_step(STEPS + 2)
        else:
            self.engine.destroy()
            more = {"checkpoint": {"load_universal": True}} if load == "universal" else {}
            self.engine = start_engine(example, to_load_into=True, **more)
        if load == "universal":
            make_universal(example, folder)
        path, client_state = self.engine.load_checkpoint(
            str(folder), load_module_only=load == "module_only", load_optimizer_states=not is_warm_start
        )
        assert path, "load_checkpoint finds nothing"
        self.history = " after a load"
        self._check_weights()
        self.expected.check_buffers(
            "a buffer is wrong after a load", dict(self.engine.module.named_buffers())
        )
        if is_warm_start:
            coarse = dtype_of(example) != torch.float32
            self.expected = self._expect(self.expected.current_model(), coarse)
        else:
            assert client_state.get("note") == "kept", f"a load loses the client's state: {client_state}"
            assert self.engine.global_steps == steps, f"a load loses the step: {self.engine.global_steps}"


def make_universal(example: Example, folder: Path) -> None:
    if example.rank == 0:
        arguments = argparse.Namespace(
            input_folder=str(folder / "saved"),
            output_folder=str(folder / "universal"),
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=True,
        )
        ds_to_universal.main(arguments)
    torch.distributed.barrier()
