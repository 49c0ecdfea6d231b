"""Puts a model under DDP, FSDP2 or tensor parallelism, with an example's arguments."""

from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

from distrepro.cases import NotOffered
from distrepro.hunting.example import Example
from distrepro_hunts.common.releases import call_if_offered, offered

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def meshes(example: Example, strategy: str, group: Any) -> tuple[Any, Any]:
    """The mesh that divides the data, and the one that divides the layers."""
    if strategy == "one_process":
        return None, None
    if strategy in ("ddp", "fsdp", "tp"):
        line = DeviceMesh.from_group(group, "cpu")
        return (None, line) if strategy == "tp" else (line, None)
    size = example.world_size
    shape = (2, 2) if size == 4 else (1, size) if example["single_rank_dimension"] == "outer" else (size, 1)
    grid = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    return (grid, None) if strategy == "hsdp" else (grid["outer"], grid["inner"])


# DistributedDataParallel


def replicate(example: Example, module: Any, group: Any) -> Any:
    is_static = not example["sometimes_used"] and example["static_graph"]
    has_unused = bool(example["unused"] or example["sometimes_used"])
    finds_unused = (has_unused and not is_static) or example["find_unused_parameters"]
    runs_often = example["accumulation"] > 1 and example["accumulate_by"] == "one_backward"
    if example["sometimes_used"] and runs_often:
        raise NotOffered("DDP looks for unused parameters in the last forward pass alone")
    repeats = runs_often or example["block_order"] == "first_twice" or example["tied"] == "blocks"
    if example["recompute"] == "reentrant" and not is_static and (finds_unused or repeats):
        raise NotOffered("DDP documents that this use of reentrant checkpoints needs a static graph")
    if group.rank():  # DDP starts from the first rank's weights
        for weight in module.parameters():
            weight.detach().add_(1)
    skips_unused = (
        example["unused"] and not example["sometimes_used"] and example["skip_all_reduce_unused_params"]
    )
    model = call_if_offered(
        DistributedDataParallel,
        module,
        process_group=group,
        static_graph=is_static,
        find_unused_parameters=finds_unused,
        skip_all_reduce_unused_params=skips_unused or None,
        gradient_as_bucket_view=example["gradient_as_bucket_view"],
        batched_grad_copy=example["batched_grad_copy"] or None,
        bucket_cap_mb=example["bucket_cap_mb"],
        broadcast_buffers=False if example["buffer"] and not example["broadcast_buffers"] else None,
    )
    if example["comm_hook"]:
        model.register_comm_hook(group, getattr(default_hooks, example["comm_hook"]))
    return model


# fully_shard


def shard(example: Example, module: Any, mesh: Any) -> list[Any]:
    if not hasattr(torch.cpu.Stream, "record_event"):
        raise NotOffered("this release's fully_shard needs a GPU")
    shards = mesh.size(mesh.ndim - 1)
    dtype = DTYPES[example["precision"]]
    reshard = example["reshard_after_forward"]
    # An ignored parameter is not cast, so it cannot take part in mixed precision.
    ignores = example["frozen"] and not dtype and example["ignore_frozen"]
    keywords = {
        "mesh": mesh,
        "reshard_after_forward": 2 if shards == 4 and example["reshard_to_two_ranks"] else reshard,
        "mp_policy": fsdp.MixedPrecisionPolicy(
            dtype, torch.float32 if dtype and example["reduce_in_fp32"] else None
        ),
        "offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False) if example["offload"] else None,
        "shard_placement_fn": (lambda weight: _last_dimension(weight, shards))
        if example["shard_last_dimension"]
        else None,
        "ignored_params": {weight for weight in module.parameters() if not weight.requires_grad}
        if ignores
        else None,
    }
    for unit in [*_inner_units(example, module), module]:
        call_if_offered(fsdp.fully_shard, unit, **keywords)
    units = [each for each in module.modules() if isinstance(each, fsdp.FSDPModule)]
    _set_reduction(example, units, shards)
    _set_prefetching(example, module)
    return units


def _last_dimension(weight: Any, shards: int) -> Any:
    """torch documents that only the first dimension may be divided unevenly."""
    size = (weight.to_local() if isinstance(weight, DTensor) else weight).shape[-1] if weight.dim() else 1
    is_split = isinstance(weight, DTensor) and weight.placements[-1].is_shard(weight.dim() - 1)
    return Shard(weight.dim() - 1) if weight.dim() > 1 and size % shards == 0 and not is_split else None


def _inner_units(example: Example, module: Any) -> list[Any]:
    """Tied parameters must be in one unit, and all ranks must run the same units."""
    wrap = example["wrap"]
    if wrap == "root":
        return []
    if wrap == "list":
        ends = [module.input if example["tied"] == "head" else module.norm, module.head]
        return [list(module.blocks), [each for each in ends if each is not None]]
    layers = [each for each in module.modules() if not any(each.children()) and list(each.parameters())]
    uses = Counter(weight for layer in layers for weight in layer.parameters())
    return [
        unit
        for unit in (layers if wrap == "layers" else module.blocks)
        if all(uses[weight] == 1 for weight in unit.parameters())
        and not (unit is module.branch and example["sometimes_used"] == "first_rank")
    ]


def _set_reduction(example: Example, units: list[Any], shards: int) -> None:
    factor = example["divide_factor"]
    # Any other factor takes a kind of reduction that gloo lacks.
    sums = example["force_sum_reduction"] or (shards > 1 and factor not in (None, shards))
    for unit in units:
        if factor:
            offered(unit, "set_gradient_divide_factor")(factor)
        if sums:
            offered(unit, "set_force_sum_reduction_for_comms")(True)
    if example["sometimes_used"] == "first_rank" or example["reduce_unused"]:
        offered(units[0], "set_reduce_scatter_unused_params")(True)
    if example["separate_reduce_group"]:
        offered(units[0], "set_separate_reduce_scatter_group")()


def _set_prefetching(example: Example, module: Any) -> None:
    blocks = [module.blocks[index] for index in dict.fromkeys(module.order)]
    for earlier, later in pairwise(each for each in blocks if isinstance(each, fsdp.FSDPModule)):
        if example["prefetch"] == "forward":
            earlier.set_modules_to_forward_prefetch([later])
        elif example["prefetch"] == "backward":
            later.set_modules_to_backward_prefetch([earlier])


# Tensor parallelism


def parallelize(example: Example, module: Any, mesh: Any) -> None:
    plan = _outer_plan(example)
    for index in range(len(module.blocks)):
        plan[f"blocks.{index}.up"], plan[f"blocks.{index}.down"] = _block_styles(example, mesh.size())
    parallel.parallelize_module(module, mesh, plan)
    if example["norm"] and example["sequence_parallel"]:
        for style in (
            parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(0)),
            parallel.SequenceParallel(sequence_dim=0),
            parallel.PrepareModuleOutput(output_layouts=Shard(0), desired_output_layouts=Replicate()),
        ):
            parallel.parallelize_module(module.norm, mesh, style)
    # A style gives each layer parameters of its own.
    if example["tied"] == "head":
        module.head.weight = module.input.weight
    elif example["tied"] == "blocks":
        module.blocks[-1].down.weight = module.blocks[0].down.weight


def _block_styles(example: Example, size: int) -> tuple[Any, Any]:
    if example["block_styles"] == "columns":
        return _by_columns(), _by_columns()
    if example["block_styles"] == "rows":
        return _by_rows(), _by_rows()
    # torch documents that a local tensor is taken for an even share.
    is_local = example["hidden"] % size == 0 and example["local_outputs"]
    return parallel.ColwiseParallel(use_local_output=is_local), parallel.RowwiseParallel()


def _outer_plan(example: Example) -> dict[str, Any]:
    styles = example["outer_styles"]
    if styles == "input_columns":
        if example["tied"] == "head":
            return {"input": _by_columns(), "head": _by_rows()}
        return {"input": _by_columns()}
    if styles == "loss_parallel":
        return {"input": _by_rows(), "head": parallel.ColwiseParallel(use_local_output=False)}
    return {"input": _by_rows(), "head": _by_columns()} if styles else {}


def _by_columns() -> Any:
    return parallel.ColwiseParallel(output_layouts=Replicate())


def _by_rows() -> Any:
    return parallel.RowwiseParallel(input_layouts=Replicate())
