"""Describes each step of an optimizer, and ends the run after the last one that the plan allows."""

import collections
import gc
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap, wrap_everywhere
from distrepro.vetting.notes import Clipped, Step, Trained, Weights
from distrepro.vetting.observers.backward import BackwardPass, BackwardPasses
from distrepro.vetting.observers.hashing import dense, hash_of, is_shard, sample, unseen
from distrepro.vetting.observers.schedules import Schedules
from distrepro.vetting.observers.wrappers import Wrappers
from distrepro.vetting.on_ranks.callers import user_line
from distrepro.vetting.on_ranks.state import RankState

_CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


@dataclass
class _Followed:
    number: int
    parameters: list[Any]
    first: Any = None  # a sample of its first weights
    steps: int = 0


class Steps:
    def __init__(
        self, state: RankState, backward: BackwardPasses, wrappers: Wrappers, schedules: Schedules
    ) -> None:
        self._state, self._backward, self._wrappers, self._schedules = state, backward, wrappers, schedules
        self._lines: dict[Any, str] = {}  # where each optimizer was made
        self._followed: dict[Any, _Followed] = {}
        self._depth = 0  # one optimizer may step others
        self._is_clipping = False
        self._unclipped: dict[int, list[float]] = {}  # by a parameter's id
        self._loss_scale = 1.0  # that the gradients still have
        wrap(torch.optim.Optimizer, "__init__", self._make)
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(lambda *_: self._after())
        for name in filter(vars(torch.nn.utils).__contains__, _CLIPS):
            wrap_everywhere(torch.nn.utils, name, self._clip)
        wrap(torch.amp.GradScaler, "scale", self._scale)
        wrap(torch.amp.GradScaler, "unscale_", self._unscale)
        when_imported("deepspeed.runtime.engine", self._watch_deepspeed)
        state.at_end.append(self._tell_last_weights)

    def _make(self, initialise: Any, optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialise(optimizer, *arguments, **keywords)
        self._lines[optimizer] = user_line()

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        self._loss_scale = scaler.get_scale()
        return scaled

    def _unscale(self, unscale: Any, scaler: Any, optimizer: Any) -> None:
        unscale(scaler, optimizer)
        self._loss_scale = 1.0

    def _clip(self, clip: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given = [*arguments, *keywords.values()]
        if self._is_clipping or self._depth > 1 or len(given) < 2:
            return clip(*arguments, **keywords)
        clipped = keywords.pop("parameters") if "parameters" in keywords else arguments[0]
        parameters = [clipped] if isinstance(clipped, torch.Tensor) else list(clipped)
        limit = float(keywords.get("max_norm", keywords.get("clip_value", given[1])))
        if math.isfinite(limit):
            with unseen():
                for each in parameters:
                    self._unclipped.setdefault(id(each), self._summary(each))
                self._state.tell(Clipped(user_line(), _gradients_hash(parameters), self._loss_scale, limit))
        self._is_clipping = True
        try:
            return clip(parameters, *arguments[1:], **keywords)
        finally:
            self._is_clipping = False

    def _before_clipping(self, parameter: Any) -> list[float]:
        return self._unclipped.pop(id(parameter), []) or self._summary(parameter)

    def _summary(self, parameter: Any) -> list[float]:
        if parameter.grad is None:
            return [0, 0.0, is_shard(parameter)]
        total = float(dense(parameter.grad).sum(dtype=torch.float64).real)
        return [hash_of(sample(parameter.grad)), total / self._loss_scale, is_shard(parameter)]

    def _before(self, optimizer: Any, arguments: Any, keywords: Any) -> Any:
        self._depth += 1
        if self._depth > 1 or not self._state.is_rank:
            return None
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        closure = keywords.get("closure") or next(iter(arguments[1:]), None)
        if not callable(closure):
            return self._tell_step(optimizer, parameters)

        def closure_and_note() -> Any:
            loss = closure()
            self._tell_step(optimizer, parameters)
            return loss

        return arguments[:1], {**keywords, "closure": closure_and_note}

    def _after(self) -> None:
        self._depth -= 1
        if not self._depth and self._state.is_rank:
            self._state.is_before_backward = False
            self._state.steps = max((each.steps for each in self._followed.values()), default=0)
            if 0 < self._state.plan.steps <= self._state.steps:
                self._state.end(is_whole=False)

    def _watch_deepspeed(self, module: Any) -> None:
        """Its own optimizer holds flat shards, and gets gradients that are clipped already."""

        def step(take: Any, engine: Any, /, *arguments: Any, **keywords: Any) -> None:
            self._depth += 2
            scale = getattr(engine.optimizer, "loss_scale", None) or getattr(engine.optimizer, "cur_scale", 1)
            inner = engine.basic_optimizer
            parameters = [each for each in engine.module.parameters() if each.requires_grad]
            self._tell_step(inner, parameters, 1 / (engine.dp_world_size * float(scale)))
            take(engine, *arguments, **keywords)
            self._depth -= 1
            self._after()

        wrap(module.DeepSpeedEngine, "_take_model_step", step)

    def _tell_step(self, optimizer: Any, parameters: list[Any], factor: float | None = None) -> None:
        passes = self._passes_of(parameters)
        if not passes:  # as when torch makes a step to lay out a state that it is about to load
            return
        if optimizer not in self._followed:
            self._followed[optimizer] = _Followed(len(self._followed), parameters)
            line, name = self._lines.get(optimizer, ""), type(optimizer).__name__
            self._state.tell(Trained(len(self._followed) - 1, line or user_line(), name, _names(parameters)))
        own = self._followed[optimizer]
        own.parameters, own.steps = parameters, own.steps + 1
        self._tell_weights(own)
        local = [pair for each in passes for pair in each.gradients.values()]
        with unseen():
            synced = [] if factor else [*map(self._before_clipping, parameters)]
            applied = None if factor else _gradients_hash(parameters)
        note = Step(
            optimizer=own.number,
            line=user_line(),
            rate=float(optimizer.param_groups[0].get("lr") or 0),
            has_state=any(optimizer.state.values()),
            sync=self._wrappers.take(parameters),
            sync_lines=self._wrappers.lines,
            terms=[term for each in passes for term in each.terms],
            local_sum=sum(total for total, _ in local),
            local_norm=math.sqrt(sum(squares for _, squares in local)),
            synced=synced,
            factor=factor,
            applied=applied,
            is_model_parallel=any(each.is_model_parallel for each in passes),
            schedules=self._schedules.positions(),
        )
        self._state.tell(note)

    def _passes_of(self, parameters: list[Any]) -> list[BackwardPass]:
        """A shard's gradient comes from a gathered tensor that no optimizer holds."""
        ids = set(map(id, parameters))
        if any(map(is_shard, parameters)):
            held = {id(each) for one in self._lines for group in one.param_groups for each in group["params"]}
            ids |= {key for each in self._backward.pending for key in each.gradients} - held
        elif not any(ids & each.gradients.keys() for each in self._backward.pending):
            # Master weights, whose gradients a script copies from the model's.
            has_gradients = any(each.grad is not None and bool(dense(each.grad).any()) for each in parameters)
            ids = {key for each in self._backward.pending for key in each.gradients if has_gradients}
        return self._backward.take(ids)

    def _tell_last_weights(self) -> None:
        for each in self._followed.values():
            self._tell_weights(each)

    def _tell_weights(self, own: _Followed) -> None:
        with unseen():
            samples = [sample(each) for each in own.parameters]
            hashes = [hash_of(each) for each in samples]
            now = torch.cat(samples)
            own.first = now if own.first is None or own.first.shape != now.shape else own.first
            moved = [float((now - own.first).norm()), float((now - own.first).sum())]
        replicated = [
            None if is_shard(each) else number for each, number in zip(own.parameters, hashes, strict=True)
        ]
        self._state.tell(Weights(own.number, replicated, hash_of(hashes), moved))


def _gradients_hash(parameters: list[Any]) -> int | None:
    gradients = [sample(each.grad) for each in parameters if each.grad is not None and not is_shard(each)]
    return hash_of(gradients) if gradients else None


def _names(parameters: list[Any]) -> list[str]:
    """Each one's longest name in any module that the script has made since its imports."""
    names: dict[int, str] = collections.defaultdict(str)
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    inner = {id(child) for each in modules for child in vars(each).get("_modules", {}).values()}
    for module in modules:
        if id(module) not in inner and "_parameters" in vars(module):
            for name, each in torch.nn.Module.named_parameters(module):
                own = f"{type(getattr(module, 'module', module)).__name__}.{name.removeprefix('module.')}"
                names[id(each)] = max(names[id(each)], own, key=len)
    return [names[id(each)] or f"a tensor of shape {list(each.shape)}" for each in parameters]
