"""Trains a tiny model with DeepSpeed for three steps, and holds it against one process on all the data.

It varies the configuration, the model, the calls that make a step, checkpoints, and how results are read.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch

from distrepro.cases import NotOffered
from distrepro.hunting.example import Complaint, Example, Hunt, Option
from distrepro.invariants import nan_filled_memory
from distrepro.invariants.training.models import full_weights
from distrepro_hunts.common.models import MODEL_OPTIONS, ROWS, Batch, batch_for, loss_of
from distrepro_hunts.common.releases import offered
from distrepro_hunts.common.warm_up import warm_up_training
from distrepro_hunts.deepspeed import readers
from distrepro_hunts.deepspeed.engine import (
    allow_fp16,
    gather_as_nccl_does,
    plain_model,
    spare_needless_work,
    start_engine,
)
from distrepro_hunts.deepspeed.expected import Expected
from distrepro_hunts.deepspeed.optimizers import has_schedule, state_keys
from distrepro_hunts.deepspeed.settings import (
    SETTINGS,
    configuration,
    dtype_of,
    uses_bf16_optimizer,
    value_of,
)

OPTIONS = {
    **{name: setting.option for name, setting in SETTINGS.items()},
    "ranks": Option(2, 3, chance=0.15),
    **MODEL_OPTIONS,
    "blocks": Option(
        1, 2, 3, usual=[2, 3]
    ),  # collectives take most of the time, and each parameter adds some
    # How the model is handed over.
    "zero_init": Option(False, True, chance=0.2, usual=[True]),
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
    "halves_gradients": Option(None, "one_by_one", "vectorized", chance=0.12),
    "overflow": Option(False, True),
    "batch_size_grows": Option(False, True, chance=0.1),
    # Calls that must change nothing.
    "evaluation": Option(
        None, "between_steps", "within_steps", "with_gradients_enabled", usual=["between_steps"]
    ),
    "housekeeping": Option(None, "zero_grad", "empty_partition_cache", chance=0.2),
    # Checkpoints.
    "resume": Option(False, True, chance=0.35, usual=[True]),
    "saved_after": Option(1, 0, 2, usual=[2]),
    "warm_start": Option(None, "module_only", "no_optimizer_states"),
    "universal": Option(False, True, chance=0.5),
    "rolls_back": Option(False, True),
    "zero_to_fp32": Option(None, "at_once", "lazily", chance=0.25),
    "save_16bit_model": Option(False, True, chance=0.2),
    # Readers, besides the module's own weights.
    "reads_master_weights": Option(False, True),
    "reads_gradients": Option(False, True),
    "reads_optimizer_state": Option(False, True),
    "local_parts": Option(False, True),
    "reads_norm": Option(False, True),
    "gathers_together": Option(False, True),
    "check_races": Option(False, True, chance=0.1),
}

REFUSALS = (
    r"AssertionError: (.* is not yet supported with ZeRO|Master weights feature requires"
    r"|managed_gradient_accumulation=False supports)"
)

PRELOAD = [
    "deepspeed.checkpoint.autoep_universal",
    "deepspeed.comm.mori",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.utils.pin_memory",
    "multiprocessing.synchronize",
    "torch._subclasses.schema_check_mode",
    "torch.profiler._cupti_monitor",
    "torch.utils.deterministic",
    "torch.utils.serialization",
]

STEPS = 3
MOST_OVERFLOWS = 40  # a loss scale halves at least every other time, from 2**32 at most
OTHER_DATA = STEPS  # the step whose batches are used for what must leave no trace


def warm_up() -> None:
    warm_up_training()
    for stage in range(4):
        with contextlib.suppress(NotOffered):  # the examples will say so
            deepspeed.DeepSpeedConfig(configuration(Example(OPTIONS, {"stage": stage}, 0, 1, Path), ROWS))


@nan_filled_memory()  # or a read of uninitialised memory would mostly pass
def run(example: Example) -> None:
    spare_needless_work()
    allow_fp16()
    gather_as_nccl_does()
    training = Training(example)
    for step in range(STEPS):
        if example["resume"] and step == example["saved_after"]:
            training.resume()
        if step:
            training.between_steps()
        training.train(step)
    training.check_optimizer()
    training.check_exports()
    training.check_ranks_agree()


class Training:
    """An engine and what is expected of it, which take each step together."""

    def __init__(self, example: Example) -> None:
        self.example, self.stage = example, example["stage"]
        self.is_managed = example["managed_gradient_accumulation"]
        self.accumulation = self._choose_accumulation()
        # Only ZeRO documents these calls, and an unmanaged engine has not reduced its gradients yet.
        self.offers_gradients = self.stage > 0 and self.is_managed
        self.writer = example["halves_gradients"] if self.offers_gradients else None
        self.micro_steps = example["gradient_accumulation_steps"]
        self.steps_tried = 0  # with those that overflowed
        self.engine = start_engine(example)
        self.expected = None if example.rank else self._expect()
        self.checked_weights: readers.Tensors | None = None  # after the last step
        self.readings: list[tuple[str, int]] = []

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

    def _expect(self) -> Expected:
        example = self.example
        clipping = example["gradient_clipping"]
        if clipping is None:  # the default differs by release
            clipping = self.engine.gradient_clipping()
        factor = example.world_size if value_of(example, "gradient_allreduce_op") == "sum" else 1
        return Expected(example, plain_model(example), clipping, factor / 2 if self.writer else factor)

    # A step.

    def train(self, step: int) -> None:
        example, engine = self.example, self.engine
        # The engine counts micro-batches from its start, so the size changes where both counts divide that.
        may_grow = step == 2 and self.accumulation == "counted_by_engine" and not example["resume"]
        if may_grow and self.steps_tried % 2 == 0 and example["batch_size_grows"]:
            self.micro_steps *= 2
            engine.set_train_batch_size(self.micro_steps * ROWS * example.world_size)
        is_scaled = example["fp16"] and not example["loss_scale"]
        if step == 1 and (is_scaled or value_of(example, "check_grad_overflow")) and example["overflow"]:
            self._take_step(OTHER_DATA, overflows=True)
            assert not engine.was_step_applied(), Complaint("a step with an infinite gradient is applied")
        for _ in range(MOST_OVERFLOWS if is_scaled else 1):
            gradients = self._take_step(step)
            if engine.was_step_applied():
                break
        assert engine.was_step_applied(), Complaint("a step is not applied", f"step {step + 1}")
        if self.expected:
            batches = [each for rank in range(example.world_size) for each in self._batches(step, rank)]
            self.expected.step(batches, self.checked_weights)
        self.checked_weights = self._check_weights()
        if gradients:
            self._check(Expected.check_gradients, f"safe_get_{self._extent()}_grad is wrong", gradients)
        # An engine that has no use for the norm may leave it out.
        if example["reads_norm"] and (norm := engine.get_global_grad_norm()) is not None:
            self._check(
                Expected.check_norm, "get_global_grad_norm is wrong", {"norm": torch.tensor(float(norm))}
            )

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
                self._evaluate()
            factor = float("inf") if is_spoiled and index == 0 else 1 / self._passes()
            return loss_of(engine, batches[index]) * factor

        try:
            self._accumulate(forward, len(batches))
        except AssertionError as error:
            # This is a refusal only where one pass does give a parameter two gradients.
            if "Gradient computed twice" in str(error) and self._recomputes_a_parameter_twice():
                raise NotImplementedError("two gradients for a parameter in one backward pass") from error
            raise
        if self.writer:
            readers.halve_gradients(engine, self._extent() if self.writer == "one_by_one" else None)
        gradients = None
        if self.offers_gradients and example["reads_gradients"]:
            scale = engine.optimizer.loss_scale if example["fp16"] else 1
            scaled = readers.read_each(engine, f"safe_get_{self._extent()}_grad")
            gradients = {name: gradient.float() / scale for name, gradient in scaled.items()}
        engine.step()
        self.steps_tried += 1
        return gradients

    def _recomputes_a_parameter_twice(self) -> bool:
        example = self.example
        is_shared = example["tied"] == "blocks" and example["blocks"] > 1
        is_repeated = example["block_order"] == "first_twice" or self.accumulation == "summed_losses"
        return example["recompute"] == "reentrant" and (is_shared or is_repeated)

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

    def between_steps(self) -> None:
        if chore := self.example["housekeeping"]:
            getattr(self.engine, chore)()
        if self.example["evaluation"]:
            self._evaluate()

    def _evaluate(self) -> None:
        example = self.example
        batch = batch_for(example, OTHER_DATA, 0, 0, dtype=dtype_of(example))
        self.engine.eval()
        with torch.set_grad_enabled(example["evaluation"] == "with_gradients_enabled"):
            loss = loss_of(self.engine, batch).detach()
        self.engine.train()
        self._check(Expected.check_loss, "an evaluation's loss is wrong", {"loss": loss}, batch)

    # Checks.

    def _check(self, check: Callable[..., None], what: str, got: readers.Tensors, *more: Any) -> None:
        """To save time only the first rank has a reference. The others must have read the same."""
        self.readings.append((what, readers.digest(got)))
        if self.expected:
            self.expected.check(check, what, got, *more)

    def check_ranks_agree(self) -> None:
        everyones: list[Any] = [None] * self.example.world_size
        torch.distributed.all_gather_object(everyones, self.readings)
        for own, first in zip(self.readings, everyones[0], strict=True):
            assert own == first, Complaint(
                f"{own[0]} on some ranks", f"rank {self.example.rank} differs from rank 0"
            )

    def _check_weights(self) -> readers.Tensors:
        together = self.stage == 3 and self.example["gathers_together"]
        weights = readers.gathered_weights(self.engine) if together else full_weights(self.engine)
        self._check(Expected.check_weights, "the weights are wrong", weights)
        return weights

    def _extent(self) -> str:
        return "local" if self.stage == 3 and self.example["local_parts"] else "full"

    def check_optimizer(self) -> None:
        example, engine = self.example, self.engine
        if self.stage and example["reads_master_weights"]:
            reader = f"safe_get_{self._extent()}_fp32_param"
            self._check(
                Expected.check_trained_weights, f"{reader} is wrong", readers.read_each(engine, reader)
            )
        if self.stage and state_keys(example) and example["reads_optimizer_state"]:
            reader = f"safe_get_{self._extent()}_optimizer_state"
            for key in state_keys(example):
                state = readers.read_each(engine, reader, key)
                self._check(Expected.check_optimizer_state, f"{reader} is wrong", state, key)

    def check_exports(self) -> None:
        example, engine = self.example, self.engine
        if self.stage and (way := example["zero_to_fp32"]):
            engine.save_checkpoint(str(example.folder / "last"))
            torch.distributed.barrier()
            if self.expected:
                state = readers.converted_checkpoint(example.folder / "last", lazily=way == "lazily")
                self.expected.check(Expected.check_saved, "zero_to_fp32's result", state)
        may_save = self.stage < 3 or example["stage3_gather_16bit_weights_on_model_save"]
        if may_save and example["save_16bit_model"]:
            assert engine.save_16bit_model(str(example.folder), "16bit"), Complaint(
                "save_16bit_model saves nothing"
            )
            if self.expected:
                self.expected.check(
                    Expected.check_saved, "save_16bit_model's file", torch.load(example.folder / "16bit")
                )

    # Checkpoints.

    def resume(self) -> None:
        example, folder, steps = self.example, self.example.folder, self.engine.global_steps
        # It is not documented which learning rate a load without the optimizer's state leaves.
        warm_start = None if has_schedule(example) else example["warm_start"]
        has_adam_state = "exp_avg" in state_keys(example) and steps > 0
        is_universal = self.stage and has_adam_state and not warm_start and example["universal"]
        self.engine.save_checkpoint(str(folder), "saved", client_state={"note": "kept"})
        torch.distributed.barrier()
        if is_universal:
            if example.rank == 0:
                readers.make_universal(folder / "saved", folder / "universal")
            torch.distributed.barrier()
        # ZeRO-3 documents that it loads only into a new engine.
        if self.stage < 3 and not (warm_start or is_universal) and example["rolls_back"]:
            self._take_step(OTHER_DATA)
        else:
            self.engine.destroy()
            more = {"checkpoint": {"load_universal": True}} if is_universal else {}
            self.engine = start_engine(example, to_load_into=True, **more)
        path, client_state = self.engine.load_checkpoint(
            str(folder), load_module_only=warm_start == "module_only", load_optimizer_states=not warm_start
        )
        assert path, Complaint("load_checkpoint finds nothing")
        weights = self._check_weights()
        self._check(Expected.check_buffers, "a buffer is wrong", dict(self.engine.module.named_buffers()))
        if not warm_start:
            assert client_state.get("note") == "kept", Complaint(
                "a load loses the client's state", f"{client_state}"
            )
            assert self.engine.global_steps == steps, Complaint(
                "a load loses the step", f"{self.engine.global_steps}"
            )
        elif self.expected:
            self.expected.forget_optimizer(weights)


HUNT = Hunt(
    package="deepspeed", options=OPTIONS, run=run, refusals=REFUSALS, preload=PRELOAD, warm_up=warm_up
)
