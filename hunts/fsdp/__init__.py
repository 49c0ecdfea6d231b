"""torch's own parallel training: DDP, FSDP2, HSDP, tensor parallelism and distributed checkpoints.

Three steps are held against one process that trains on all the data: each gradient, the norm that clipping
finds, the weights, and the loss of an evaluation. Between two steps the run may go through a checkpoint, and
continue under another strategy or on another number of ranks.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as state_dicts

from distrepro.cases import NotOffered
from distrepro.hunting.example import Complaint, Example, Hunt, Option
from distrepro.invariants.training.models import full_weights, whole
from distrepro.invariants.training.norms import tensor_difference
from distrepro.invariants.training.reference import Reference
from distrepro_hunts.common.models import (
    MODEL_OPTIONS,
    Batch,
    batch_for,
    build_model,
    build_optimizer,
    loss_of,
)
from distrepro_hunts.common.warm_up import warm_up_training
from distrepro_hunts.fsdp.checkpoints import resumed
from distrepro_hunts.fsdp.jobs import MAX_NORM, Job, autocast
from distrepro_hunts.fsdp.strategies import DTYPES

Setting = partial(Option, setting=True)

OPTIONS = {
    # A mesh of two dimensions is 2 by 2 on four ranks. On fewer, one dimension has a single rank.
    "strategy": Setting("ddp", "fsdp", "hsdp", "tp", "fsdp+tp", chance=0.72),
    "ranks": Option(2, 3, 4, chance=0.3),
    "single_rank_dimension": Option("outer", "inner", chance=0.5),
    # FSDP's mixed precision where it is used, and else autocast.
    "precision": Setting("fp32", "bf16", "fp16", chance=0.25),
    "checkpoint_wrapper": Setting(False, True, chance=0.15),
    **MODEL_OPTIONS,
    # FSDP refuses scalars, and weights that are not contiguous.
    "odd_parameter": MODEL_OPTIONS["odd_parameter"].with_chance(0.15),
    "layout": MODEL_OPTIONS["layout"].with_chance(0.06),
    "hidden": MODEL_OPTIONS["hidden"].with_chance(0.2),
    "recompute": MODEL_OPTIONS["recompute"].with_chance(0.45),
    "sometimes_used": Option(*MODEL_OPTIONS["sometimes_used"].values, "first_rank", chance=0.25),
    "optimizer": MODEL_OPTIONS["optimizer"].with_chance(0.65),
    # DistributedDataParallel
    "static_graph": Setting(False, True),
    "find_unused_parameters": Setting(False, True),  # it is also set wherever the model needs it
    "skip_all_reduce_unused_params": Setting(False, True),
    "gradient_as_bucket_view": Setting(False, True),
    "batched_grad_copy": Setting(False, True),
    "bucket_cap_mb": Option(None, 0.00001, 0.0005, chance=0.5),
    "broadcast_buffers": Setting(True, False),
    "comm_hook": Setting(None, "allreduce_hook", "fp16_compress_hook"),
    "zero_redundancy": Setting(False, True),
    # fully_shard, and the methods that it gives a module
    "wrap": Setting("root", "blocks", "layers", "list", chance=0.8),
    "reshard_after_forward": Setting(None, True, False),
    "reshard_to_two_ranks": Setting(False, True, chance=0.6),
    "reduce_in_fp32": Setting(False, True, chance=0.5),
    "offload": Setting(False, True, chance=0.15),
    "shard_last_dimension": Setting(False, True),
    "ignore_frozen": Setting(False, True),
    "prefetch": Setting(None, "forward", "backward", "unshard"),
    "divide_factor": Setting(None, 1, 2, 5, chance=0.15),
    "force_sum_reduction": Setting(False, True, chance=0.15),
    "reduce_unused": Setting(False, True, chance=0.15),
    "separate_reduce_group": Setting(False, True, chance=0.05),
    # Tensor parallelism: the styles of a block's two layers, of the first and last layer, and of the norm.
    "block_styles": Option("columns_then_rows", "columns", "rows"),
    "local_outputs": Option(True, False),
    "outer_styles": Option(None, "vocabulary", "loss_parallel", "input_columns"),
    "sequence_parallel": Option(False, True, chance=0.5),
    # The training loop
    "accumulation": Setting(1, 2, 3, chance=0.5),
    "accumulate_by": Option("no_sync", "sync", "no_all_reduce", "one_backward", chance=0.55, usual=["sync"]),
    "keep_unsharded": Option(False, True),
    "mark_last_backward": Option(False, True),
    "clip": Option(None, "clip_grad_norm_", "get_total_norm", usual=["clip_grad_norm_"]),
    "foreach": Option(False, True, usual=[True]),
    "set_to_none": Option(True, False),
    "evaluate": Option(
        None, "between_steps", "from_the_start", "between_micro_batches", usual=["between_steps"]
    ),
    "inference_mode": Option(False, True),
    "reader": Option("parameters", "state_dict", "full_state_dict", "with_optimizer", "unshard"),
    # Checkpoints: what they are loaded into, and when
    "resume": Option(None, "fresh", "used", "rollback", chance=0.45),
    "save_after": Option("one_step", "two_steps", "no_step"),
    "resume_as": Setting(None, "ddp", "fsdp", "hsdp", "tp", "fsdp+tp", "one_process"),
    "resize": Option(None, "fewer_ranks", "more_ranks"),
    "meta_device": Option(False, True),
    # Checkpoints: how the state is got, stored and set
    "state_dict": Setting("sharded", "full", "rank0", chance=0.45),
    "separate_calls": Option(False, True, chance=0.5),
    "flatten_optimizer_state_dict": Option(False, True, chance=0.15),
    "ignore_frozen_params": Option(False, True),
    "cpu_offload": Option(False, True),
    "stateful": Option(False, True),
    "async_save": Option(False, True),
    "writer": Option(None, "file_per_tensor", "two_threads", "lowest_rank", "cached_plan"),
    "convert": Option(False, True, chance=0.15),
}

REFUSALS = "|".join(
    [
        "fully_shard doesn't support scalar parameters",
        "Missing optimizer state for parameter .* To load anyway",
        "in-place operations that require placement changes are not supported",
        "which requires redistribution. Please redistribute",
    ]
)
PRELOAD = ("torch._dynamo", "torch.distributed.checkpoint._fsspec_filesystem", "torch.utils.serialization")

STEPS = 3
HALF_TOLERANCE = 0.04
SPLIT_HALF_TOLERANCE = 0.1  # tensor parallelism rounds the parts of a sum, which one process never forms
FEW_ELEMENTS = 4


def run(example: Example) -> None:
    job = Job(example, example["strategy"], split=_starts_split(example))
    reference = _reference(example, job)
    for step in range(STEPS):
        if step or example["reader"] != "parameters":
            _check_weights(example, job, reference)
        if example["evaluate"] == "from_the_start" or (step and example["evaluate"] == "between_steps"):
            _check_evaluation(example, job, reference)
        if example["resume"] and step == ("no_step", "one_step", "two_steps").index(example["save_after"]):
            job = resumed(example, job)
        _check_step(example, job, reference, step)
    _check_weights(example, job, reference)


def _starts_split(example: Example) -> bool:
    return example["resume"] in ("fresh", "used") and example["resize"] == "more_ranks"


def _reference(example: Example, job: Job) -> Reference:
    tolerance = HALF_TOLERANCE if job.is_lossy else None
    if example["precision"] != "fp32" and job.has_tensor_parallelism:
        tolerance = SPLIT_HALF_TOLERANCE
        if example["norm"] and example["width"] < FEW_ELEMENTS:
            raise NotOffered("a norm over so few elements magnifies rounding beyond any tolerance")
    return Reference(
        build_model(example),
        partial(build_optimizer, example),
        dtype=DTYPES[example["precision"]] if job.units else None,
        max_grad_norm=MAX_NORM if example["clip"] else None,
        tolerance=tolerance,
    )


def _check_step(example: Example, job: Job, reference: Reference, step: int) -> None:
    for _ in job.micro_batches(step):
        if example["evaluate"] == "between_micro_batches":
            _check_evaluation(example, job, reference)
    gradients = _gradients(example, job)
    zeros = [name for name, gradient in gradients.items() if not gradient.any()]
    batches = [batch for rank in range(job.data_ranks) for batch in job.batches(step, rank)]
    reference.step(batches, partial(_reference_loss, job, zeros))
    _check_gradients(gradients, reference)
    if example["clip"]:
        norm = job.clip()
        assert abs(norm - reference.norm) <= reference.tolerance * reference.norm, Complaint(
            "clipping finds a wrong norm", f"{norm:.6g} in step {reference.steps}, not {reference.norm:.6g}"
        )
    job.update()


def _reference_loss(job: Job, zeros: list[str], model: Any, batch: Batch) -> Any:
    """An unused parameter may get no gradient or a zero, which momentum tells apart. This follows the run."""
    with autocast(job.autocast_dtype):
        return loss_of(model, batch) + sum(0 * model.get_parameter(name).sum() for name in zeros)


def _gradients(example: Example, job: Job) -> dict[str, torch.Tensor]:
    names = [name for name, weight in job.parameters.items() if weight.grad is not None]
    if example["unused"] or example["sometimes_used"]:
        everyones: list[Any] = [None] * job.group.size()
        dist.all_gather_object(everyones, names, job.group)
        disputed = {name for theirs in everyones for name in set(theirs) ^ set(names)}
        assert not disputed, Complaint("only some ranks have a gradient", f"{min(disputed)}")
    return {name: whole(job.parameters[name].grad) for name in names}


def _check_gradients(gradients: Mapping[str, torch.Tensor], reference: Reference) -> None:
    for name, expected in reference.gradients.items():
        zero = torch.zeros_like(reference.initial[name])
        floor = reference.tolerance * reference.norm / 10 if _may_cancel(name, zero) else 0.0
        found = tensor_difference(
            gradients.get(name, zero),
            zero if expected is None else expected,
            reference.tolerance,
            noise=max(floor, reference.gradient_noise.get(name, 0.0)),
        )
        assert not found, Complaint(
            "a gradient is wrong", f"in step {reference.steps}, that of {name} {found}"
        )


def _may_cancel(name: str, weight: torch.Tensor) -> bool:
    """Whether its gradient is so few sums that it can be all rounding. A scale's is a multiple of one sum."""
    return weight.numel() < FEW_ELEMENTS or name.startswith("scales.")


def _check_weights(example: Example, job: Job, reference: Reference) -> None:
    weights, expected = _read_weights(example["reader"], job), reference.weights
    unjudged = {name: each for name, each in expected.items() if job.is_lossy and _may_cancel(name, each)}
    found = reference.difference({**weights, **unjudged})
    assert not found, Complaint("the weights are wrong", f"after {reference.steps} of {STEPS} steps, {found}")
    if job.is_lossy:  # a small difference would grow from step to step, so the reference goes on from these
        for name, weight in expected.items():
            weight.copy_(weights[name])


def _read_weights(reader: str, job: Job) -> Mapping[str, Any]:
    if reader == "full_state_dict":
        options = state_dicts.StateDictOptions(full_state_dict=True)
        return dict(state_dicts.get_model_state_dict(job.model, options=options))
    if reader == "state_dict":
        return {name: whole(value) for name, value in job.module.state_dict().items()}
    if reader == "with_optimizer" and not job.has_zero_redundancy:
        weights, _ = state_dicts.get_state_dict(job.model, job.optimizer)
        return {name: whole(value) for name, value in weights.items()}
    units = job.units if reader == "unshard" else []
    for unit in units:
        unit.unshard()
    copies = full_weights(job.model)
    for unit in units:
        unit.reshard()
    return copies


def _check_evaluation(example: Example, job: Job, reference: Reference) -> None:
    batch = batch_for(example, STEPS, 0, job.data_rank)
    plain = build_model(example)
    plain.load_state_dict(reference.weights, strict=False)
    got, expected = job.evaluate(batch), loss_of(plain, batch).item()
    assert abs(got - expected) <= reference.tolerance * max(1, expected), Complaint(
        "an evaluation is wrong", f"after {reference.steps} steps its loss is {got:.6g}, not {expected:.6g}"
    )


HUNT = Hunt(
    package="torch", options=OPTIONS, run=run, refusals=REFUSALS, preload=PRELOAD, warm_up=warm_up_training
)
