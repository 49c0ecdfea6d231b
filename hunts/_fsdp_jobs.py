"""A model under one of torch's parallel strategies, and its training loop, as a user would write them."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

from distrepro.cases.model import NotOffered
from distrepro.hunting.example import Example, offered
from distrepro_hunts._models import Batch, batch_for, build_model, build_optimizer, learning_rate, loss_of

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_NORM = 0.5


class Job:
    """A `split` job has all ranks but the last, which runs the same job alone.

    A `blank` one is yet to load a checkpoint, and differs in all that the checkpoint holds.
    """

    def __init__(self, example: Example, strategy: str, *, split: bool = False, blank: bool = False) -> None:
        self.example = example
        self.group = _own_part(example) if split else dist.group.WORLD
        self.strategy = "fsdp" if split and strategy in ("hsdp", "fsdp+tp") else strategy
        data_mesh, tensor_mesh = _meshes(example, self.strategy, self.group)
        # The two jobs of a split world must reach one checkpoint, so until then all ranks take the same data.
        has_own_data = data_mesh is not None and (blank or not split)
        peers = data_mesh.mesh.flatten().tolist() if has_own_data else [example.rank]
        self.data_rank, self.data_ranks = peers.index(example.rank), len(peers)
        self.has_tensor_parallelism = tensor_mesh is not None
        is_sharded = data_mesh is not None and self.strategy != "ddp"
        self.autocast_dtype = None if is_sharded else DTYPES[example["precision"]]
        self.units: list[Any] = []  # the modules that fully_shard was called on
        self.loss_scale = 1 / example["accumulation"]

        on_meta = blank and is_sharded and _is_saved_whole(example) and example["meta_device"]
        with torch.device("meta" if on_meta else "cpu"):
            self.module: Any = build_model(example)
        if blank and not on_meta:
            _spoil(example, self.module)
        if tensor_mesh is not None:
            _parallelize(example, self.module, tensor_mesh)
        if example["checkpoint_wrapper"]:
            self.module.blocks = torch.nn.ModuleList(map(checkpoint_wrapper, self.module.blocks))
        if is_sharded:
            self.units = _shard(example, self.module, data_mesh)
            if example["divide_factor"]:
                self.loss_scale *= example["divide_factor"] / data_mesh.size()
        if on_meta:
            self.module.to_empty(device="cpu")
            for tensor in self.module.state_dict().values():
                tensor.fill_(0.1)
        self.model = _replicate(example, self.module, self.group) if self.strategy == "ddp" else self.module
        self.parameters = {
            name.replace("_checkpoint_wrapped_module.", ""): weight
            for name, weight in self.module.named_parameters()
        }
        self.optimizer, self.scheduler = build_optimizer(example, self.model)
        if self.has_zero_redundancy:
            self._shard_optimizer()

    @property
    def is_lossy(self) -> bool:
        """Whether gradients are found or sent in half precision, now or after a checkpoint."""
        example = self.example
        has_ddp = "ddp" in (example["strategy"], resumed_strategy(example))
        return bool(
            example["precision"] != "fp32" or (has_ddp and example["comm_hook"] == "fp16_compress_hook")
        )

    @property
    def has_zero_redundancy(self) -> bool:
        # Its state has to be consolidated, which the functions for distributed checkpoints do not do.
        return self.strategy == "ddp" and not self.example["resume"] and self.example["zero_redundancy"]

    def _shard_optimizer(self) -> None:
        groups, kind = self.optimizer.param_groups, type(self.optimizer)
        self.optimizer = optim.ZeroRedundancyOptimizer(groups, kind, lr=learning_rate(self.example))
        if self.scheduler:
            self.scheduler = type(self.scheduler)(
                self.optimizer, self.scheduler.step_size, self.scheduler.gamma
            )

    def batches(self, step: int, rank: int) -> list[Batch]:
        return [batch_for(self.example, step, index, rank) for index in range(self.example["accumulation"])]

    def _loss_context(self) -> Any:
        is_parallel = self.has_tensor_parallelism and self.example["outer_styles"] == "loss_parallel"
        return parallel.loss_parallel() if is_parallel else contextlib.nullcontext()

    def _loss(self, batch: Batch) -> Any:
        if self.units and self.example["prefetch"] == "unshard":
            self.module.unshard(async_op=True)
        with autocast(self.autocast_dtype):
            return loss_of(self.model, batch)

    def evaluate(self, batch: Batch) -> float:
        self.model.eval()
        with (
            torch.inference_mode() if self.example["inference_mode"] else torch.no_grad(),
            self._loss_context(),
        ):
            loss = float(whole(self._loss(batch)))
        self.model.train()
        return loss

    def micro_batches(self, step: int) -> Iterator[None]:
        """Finds a step's gradients, and yields between two backward passes."""
        batches = self.batches(step, self.data_rank)
        way = self.example["accumulate_by"] if batches[1:] else "sync"
        passes = [batches] if way == "one_backward" else [[batch] for batch in batches]
        self._drift_buffer()
        for index, together in enumerate(passes):
            if index:
                yield
            is_last = index == len(passes) - 1
            if self.units and passes[1:]:
                self._announce_backward(way, is_last)
            skips_sync = self.strategy == "ddp" and way in ("no_sync", "no_all_reduce") and not is_last
            with self.model.no_sync() if skips_sync else contextlib.nullcontext(), self._loss_context():
                (sum(map(self._loss, together)) * self.loss_scale).backward()

    def _announce_backward(self, way: str, is_last: bool) -> None:
        if way == "no_sync":
            self.module.set_requires_gradient_sync(is_last)
        elif way == "no_all_reduce":
            self.module.set_requires_all_reduce(is_last)
        if self.example["keep_unsharded"]:
            self.module.set_reshard_after_backward(is_last)
        if self.example["mark_last_backward"]:
            self.module.set_is_last_backward(is_last)

    def _drift_buffer(self) -> None:
        """DDP replaces it with the first rank's, unless the last forward pass was an evaluation."""
        example = self.example
        is_synced = self.strategy == "ddp" and example["buffer"] and example["broadcast_buffers"]
        if is_synced and not example["evaluate"] and self.data_rank:
            self.module.shift.add_(1)

    def clip(self) -> float:
        weights = [weight for weight in self.parameters.values() if weight.grad is not None]
        if self.example["clip"] == "clip_grad_norm_":
            return float(whole(torch.nn.utils.clip_grad_norm_(weights, MAX_NORM, foreach=self._foreach)))
        by_mesh: dict[Any, list[Any]] = {}
        for weight in weights:
            by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight.grad)
        norms = [
            whole(torch.nn.utils.get_total_norm(each, foreach=self._foreach)) for each in by_mesh.values()
        ]
        total = torch.stack(norms).norm()
        torch.nn.utils.clip_grads_with_norm_(weights, MAX_NORM, total, foreach=self._foreach)
        return float(total)

    def update(self) -> None:
        for group in self.optimizer.param_groups:
            group["foreach"] = self._foreach
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.example["set_to_none"])
        if self.scheduler:
            self.scheduler.step()

    @property
    def _foreach(self) -> bool:
        """The kernels that a GPU takes by default. They need all their tensors on one mesh."""
        return not self.has_tensor_parallelism and self.example["foreach"]


def autocast(dtype: Any) -> Any:
    return torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext()


def whole(tensor: Any) -> Any:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def resumed_strategy(example: Example) -> str:
    # Autocast and FSDP round differently, and the reference can follow only one of them.
    may_change = example["resume"] in ("fresh", "used") and example["precision"] == "fp32"
    return str((may_change and example["resume_as"]) or example["strategy"])


def omits_frozen(example: Example) -> bool:
    return bool(example["frozen"] and example["ignore_frozen_params"])


def _is_saved_whole(example: Example) -> bool:
    return example["buffer"] != "not_persistent" and not omits_frozen(example)


def _spoil(example: Example, model: Any) -> None:
    for weight in model.parameters():
        if weight.requires_grad or not omits_frozen(example):
            weight.detach().add_(0.1)
    if example["buffer"] == "persistent":
        model.shift.add_(0.1)


def _own_part(example: Example) -> Any:
    *others, last = range(example.world_size)
    return dist.new_subgroups_by_enumeration([others, [last]])[0]


def _meshes(example: Example, strategy: str, group: Any) -> tuple[Any, Any]:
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


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Passes on the keywords that are not None."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if lacking := given.keys() - inspect.signature(function).parameters.keys():
        raise NotOffered(f"this release has no {min(lacking)}")
    return function(*arguments, **given)


# DistributedDataParallel


def _replicate(example: Example, module: Any, group: Any) -> Any:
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
    model = _call(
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


def _shard(example: Example, module: Any, mesh: Any) -> list[Any]:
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
        _call(fsdp.fully_shard, unit, **keywords)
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


def _parallelize(example: Example, module: Any, mesh: Any) -> None:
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
