"""Two ways to make the same calls: on a rank's stages under a schedule, and on the unsplit model."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from distrepro.hunting.example import Example
from distrepro.invariants.training.models import whole
from distrepro_hunts.common.releases import call_if_offered, offered, offered_keywords
from distrepro_hunts.pipeline.model import Batch, Whole, as_tuple, batch_for, loss_of, micro_batches

ONE_STAGE_EACH = ("GPipe", "1F1B")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
_CPU = torch.device("cpu")
_GRID = 4  # ranks that make two replicas of a pipeline of two
_RATE = 0.02

Readings = dict[tuple[str, str], torch.Tensor]  # by what it is, and its name


class Layout:
    """What an example's options come to."""

    def __init__(self, example: Example) -> None:
        self.example, self.schedule = example, example["schedule"]
        self.is_traced = example["split"] == "traced"
        self.wrapper = None if self.is_traced else example["wrapper"]
        self.replicas = 2 if self.wrapper and example.world_size == _GRID else 1
        self.depth = example.world_size // self.replicas
        if self.schedule in ONE_STAGE_EACH:
            self.stages = self.depth
        else:
            self.stages = self.depth * (2 if self.schedule in V_SHAPED else example["stages_per_rank"])
        self.chunks = example["micro_batches"]
        self.rows = self.chunks * example["rows"] + example["extra_rows"]
        self.loss = partial(loss_of, reduction=example["reduction"])
        self.loss_keywords: dict[str, Any] = {"weight": 0.5} if example["loss_kwargs"] else {}

    def stages_at(self, place: int) -> list[int]:
        if self.schedule in V_SHAPED:
            return [place, self.stages - 1 - place]
        return list(range(place, self.stages, self.depth))

    def batch(self, call: int, replica: int) -> Batch:
        return batch_for(self.example, self.rows, call, replica)


class Pipeline:
    """One rank's stages."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.example = layout, layout.example
        self.mesh = init_device_mesh("cpu", (layout.replicas, layout.depth), mesh_dim_names=("data", "pipe"))
        self.replica, place = divmod(self.example.rank, layout.depth)
        self.modules: dict[int, Any] = {}
        # Only NCCL needs this greeting, and some releases send one that gloo cannot take.
        pipelining.stage._PipelineStageBase._get_init_p2p_neighbors_ops = lambda stage: []
        self.stages = self._build_stages(layout.stages_at(place))
        self.schedule = self._build_schedule(layout.loss)
        self.forward_only: Any = None

    def _build_stages(self, indices: list[int]) -> list[Any]:
        layout, group = self.layout, self.mesh.get_group("pipe")
        model, sample = (
            Whole(self.example, layout.stages),
            micro_batches(layout.batch(0, 0), layout.chunks)[0],
        )
        if layout.is_traced:
            cuts = {f"parts.{i}": pipelining.SplitPoint.BEGINNING for i in range(1, layout.stages)}
            pipe = pipelining.pipeline(model, (sample.inputs,), split_spec=cuts)
            self.modules = {i: pipe.get_stage_module(i) for i in indices}
            return [pipe.build_stage(i, _CPU, group) for i in indices]
        self.modules = {i: model.parts[i] for i in indices}
        shapes = self._shapes(sample) if self.example["split"] == "with_shapes" else [{}] * layout.stages
        return [
            pipelining.PipelineStage(self._wrapped(module), i, layout.stages, _CPU, group=group, **shapes[i])
            for i, module in self.modules.items()
        ]

    def _shapes(self, sample: Batch) -> list[dict[str, Any]]:
        values = [(sample.inputs,)]
        for part in Whole(self.example, self.layout.stages).parts:
            outputs = as_tuple(part(*values[-1], **sample.keywords))
            values.append(tuple(each.detach().requires_grad_(each.requires_grad) for each in outputs))
        return [{"input_args": values[i], "output_args": values[i + 1]} for i in range(self.layout.stages)]

    def _wrapped(self, module: Any) -> Any:
        example, data = self.example, self.mesh["data"]
        if not self.layout.wrapper or not any(each.requires_grad for each in module.parameters()):
            return module
        if self.layout.wrapper == "ddp":
            return torch.nn.parallel.DistributedDataParallel(
                module,
                process_group=data.get_group(),
                broadcast_buffers=False,
                find_unused_parameters=example["unused"],
                gradient_as_bucket_view=example["gradient_as_bucket_view"],
            )
        shard = partial(fully_shard, mesh=data, reshard_after_forward=example["reshard_after_forward"])
        if example["layer_use"] != "tied" and example["shards_layers"]:
            for layer in module.layers:
                shard(layer)
        return shard(module)

    def _build_schedule(self, loss: Any) -> Any:
        layout, example = self.layout, self.example
        has_one = layout.schedule in ONE_STAGE_EACH
        return call_if_offered(
            offered(pipelining, f"Schedule{layout.schedule}"),
            self.stages[0] if has_one else self.stages,
            layout.chunks,
            loss_fn=loss,
            scale_grads=example["reduction"] == "mean",
            defer_pp_recv=(not has_one and example["defer_pp_recv"]) or None,
        )

    def train(self, call: int) -> Readings:
        return self._call(self.schedule.step, call, has_loss=True)

    def evaluate(self, call: int) -> Readings:
        example = self.example
        with evaluating(self.layout, list(self.modules.values())):
            if example["evaluate_by"] == "eval":
                return self._call(offered(self.schedule, "eval"), call, has_loss=True)
            self.forward_only = self.forward_only or self._build_schedule(None)
            return self._call(self.forward_only.step, call, has_loss=False)

    def _call(self, method: Any, call: int, has_loss: bool) -> Readings:
        batch, losses = self.layout.batch(call, self.replica), list[Any]()
        inputs = [batch.inputs] if 0 in self.modules else []
        is_last = self.layout.stages - 1 in self.modules
        keywords = {"target": batch.targets, "losses": losses} if is_last and has_loss else {}
        returns = self.example["return_outputs"]
        more = {
            "return_outputs": None if returns else False,
            "loss_kwargs": self.layout.loss_keywords or None,
        }
        output = method(*inputs, **keywords, **batch.keywords, **offered_keywords(self.schedule.step, more))
        readings = _named("an output", as_tuple(output)) if is_last and returns else {}
        return readings | _named("a loss", losses)

    def state(self) -> Readings:
        readings: Readings = {}
        for index, module in self.modules.items():
            readings |= _state_of(module, "" if self.layout.is_traced else f"parts.{index}.")
        return readings

    def update(self) -> None:
        _update(self.example, list(self.modules.values()))


class Unsplit:
    """A model for each replica, since each has its own buffers."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.models = [Whole(layout.example, layout.stages) for _ in range(layout.replicas)]

    def train(self, call: int) -> list[Readings]:
        readings = [self._call(replica, call, has_loss=True) for replica in range(len(self.models))]
        for same in zip(*(model.parameters() for model in self.models), strict=True):
            if same[0].grad is not None:
                mean = torch.stack([each.grad for each in same]).mean(0)
                for each in same:
                    each.grad.copy_(mean)
        return readings

    def evaluate(self, call: int) -> list[Readings]:
        has_loss = self.layout.example["evaluate_by"] == "eval"
        with evaluating(self.layout, self.models), torch.no_grad():
            return [self._call(replica, call, has_loss) for replica in range(len(self.models))]

    def _call(self, replica: int, call: int, has_loss: bool) -> Readings:
        layout, outputs, losses = self.layout, [], []
        for batch in micro_batches(layout.batch(call, replica), layout.chunks):
            outputs.append(as_tuple(self.models[replica](batch.inputs, **batch.keywords)))
            losses.append(layout.loss(outputs[-1], batch.targets, **layout.loss_keywords))
            if torch.is_grad_enabled():
                (losses[-1] / (layout.chunks if layout.example["reduction"] == "mean" else 1)).backward()
        joined = [torch.cat(pieces) for pieces in zip(*outputs, strict=True)]
        readings = _named("an output", joined) if layout.example["return_outputs"] else {}
        return readings | _named("a loss", losses if has_loss else [])

    def state(self) -> list[Readings]:
        return [_state_of(model, "") for model in self.models]

    def update(self) -> None:
        _update(self.layout.example, self.models)


@contextlib.contextmanager
def evaluating(layout: Layout, modules: list[Any]) -> Any:
    """A traced model stays in the mode in which it was traced."""
    switched = [] if layout.is_traced else modules
    for module in switched:
        module.eval()
    with torch.set_grad_enabled(not layout.example["no_grad"]):
        yield
    for module in switched:
        module.train()


def _named(what: str, tensors: Any) -> Readings:
    return {(what, f"number {index}"): each.detach().clone() for index, each in enumerate(tensors)}


def _state_of(module: Any, prefix: str) -> Readings:
    """A parameter without a gradient reads as zeros."""
    readings = {("a buffer", prefix + name): each.clone() for name, each in module.named_buffers()}
    for name, weight in module.named_parameters(remove_duplicate=False):
        gradient = torch.zeros(weight.shape) if weight.grad is None else whole(weight.grad)
        readings["a gradient", prefix + name] = gradient.detach().clone()
    return readings


def _update(example: Example, modules: list[Any]) -> None:
    for module in modules:
        with torch.no_grad():
            for weight in module.parameters():
                if weight.grad is not None:
                    weight.sub_(weight.grad, alpha=_RATE)
        module.zero_grad(set_to_none=example["set_to_none"])
