"""The `fsdp` hunt's training loop, as a user would write it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import parallel

from distrepro.hunting.example import Example
from distrepro.invariants.training.models import plain_parameters, whole
from distrepro_hunts.common.models import (
    Batch,
    batch_for,
    build_model,
    build_optimizer,
    learning_rate,
    loss_of,
)
from distrepro_hunts.fsdp.strategies import DTYPES, meshes, parallelize, replicate, shard

MAX_NORM = 0.5


class Job:
    """A `split` job has all ranks but the last, which runs the same job alone.

    A `blank` one is yet to load a checkpoint, and differs in all that the checkpoint holds.
    """

    def __init__(self, example: Example, strategy: str, *, split: bool = False, blank: bool = False) -> None:
        self.example = example
        self.group = _own_part(example) if split else dist.group.WORLD
        self.strategy = "fsdp" if split and strategy in ("hsdp", "fsdp+tp") else strategy
        data_mesh, tensor_mesh = meshes(example, self.strategy, self.group)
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
            parallelize(example, self.module, tensor_mesh)
        if example["checkpoint_wrapper"]:
            self.module.blocks = torch.nn.ModuleList(map(checkpoint_wrapper, self.module.blocks))
        if is_sharded:
            self.units = shard(example, self.module, data_mesh)
            if example["divide_factor"]:
                self.loss_scale *= example["divide_factor"] / data_mesh.size()
        if on_meta:
            self.module.to_empty(device="cpu")
            for tensor in self.module.state_dict().values():
                tensor.fill_(0.1)
        self.model = replicate(example, self.module, self.group) if self.strategy == "ddp" else self.module
        self.parameters = dict(plain_parameters(self.module))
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
