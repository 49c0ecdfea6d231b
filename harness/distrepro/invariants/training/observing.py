"""Records what the training under test does: its forward passes, and what its optimizer is given."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from distrepro.invariants.training.models import plain_parameters, whole
from distrepro.invariants.training.norms import Tensor, clipping_factor, norm_of
from distrepro.invariants.training.randomness import random_state

_SAMPLED = 1024  # elements of a forward pass's output


@dataclass
class ForwardPass:
    random_state: bytes
    is_training: bool
    output: Tensor | None = None  # a sample of it


@dataclass
class Forwards:
    """What one process needs, to repeat a rank's forward passes of one step."""

    random_state: bytes = field(default_factory=random_state)  # as the step began
    passes: list[ForwardPass] = field(default_factory=list)
    autocast: Any = None  # its dtype, if it was on


@dataclass
class Observation:
    """One step on this rank. The dicts go by the tensors that an optimizer stepped."""

    forwards: Forwards = field(default_factory=Forwards)
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)  # after clipping
    clipping: dict[Tensor, float] = field(default_factory=dict)  # what it multiplied each by
    rates: dict[Tensor, float] = field(default_factory=dict)
    optimizers: set[type] = field(default_factory=set)


class Observer:
    """Watches while `train` runs. That may take all its steps before it yields for the first."""

    def __init__(self, model: Any) -> None:
        self.names: dict[Tensor, str] = {}  # of every parameter that the model has had
        self.has_stale_optimizer = False  # it holds parameters that the model has replaced, as sharding does
        self._model = model
        self._original = set(model.parameters())
        self._steps: list[Observation] = []  # those that are not taken yet
        self._coming = Observation()  # what has happened since an optimizer last stepped
        self._open_hooks: list[Any] = []  # one for each optimizer that is inside its `step`

    def __deepcopy__(self, memo: Any) -> "Observer":
        return self  # a copy of the model has its hooks, and reports here too

    def __reduce__(self) -> Any:
        return _Unobserved, ()  # and a pickled one reports nowhere

    @contextmanager
    def watching(self) -> Iterator[None]:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        wrapped: list[tuple[Any, str, Callable[[Any], Any]]] = [
            (torch.nn.utils.clip_grad, "_clip_grads_with_norm_", self._clipping),
            (torch.nn.utils, "clip_grads_with_norm_", self._clipping),
            (torch.autocast, "__enter__", self._entering_autocast),
        ]
        if "deepspeed" in sys.modules:
            wrapped.append((sys.modules["deepspeed"].DeepSpeedEngine, "_take_model_step", self._engine_step))
        self._coming = Observation()
        with ExitStack() as stack:
            for owner, name, wrap in wrapped:
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            if not isinstance(self._model, torch.jit.ScriptModule):
                stack.enter_context(self._model.register_forward_pre_hook(self.before_forward))
                stack.enter_context(self._model.register_forward_hook(self.after_forward))
            yield

    def take_step(self, trained: Any) -> Observation:
        if hasattr(trained, "named_parameters"):
            self.names.update({weight: name for name, weight in plain_parameters(trained)})
        return self._steps.pop(0) if self._steps else self._coming

    def before_forward(self, model: Any, arguments: Any) -> None:
        if _is_recorded():
            self._coming.forwards.passes.append(ForwardPass(random_state(), model.training))

    def after_forward(self, model: Any, arguments: Any, output: Any) -> None:
        if _is_recorded() and self._coming.forwards.passes:
            self._coming.forwards.passes[-1].output = sample_of(output)

    def _entering_autocast(self, enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def entered(context: Any) -> Any:
            import torch

            result = enter(context)
            if _is_recorded() and torch.is_autocast_enabled(context.device):
                self._coming.forwards.autocast = torch.get_autocast_dtype(context.device)
            return result

        return entered

    def _clipping(self, clip: Callable[..., None]) -> Callable[..., None]:
        def clipped(parameters: Any, max_norm: float, total_norm: Tensor, *rest: Any, **options: Any) -> None:
            parameters = [parameters] if hasattr(parameters, "grad") else list(parameters)
            if math.isfinite(max_norm):  # an infinite one only asks for the norm
                factor = clipping_factor(float(whole(total_norm)), float(max_norm))
                for weight in parameters:
                    self._coming.clipping[weight] = self._coming.clipping.get(weight, 1.0) * factor
            clip(parameters, max_norm, total_norm, *rest, **options)

        return clipped

    def _before_step(self, optimizer: Any, arguments: Any, keywords: Any) -> None:
        # The optimizer's own hooks run after this one and may change the gradients, so look after them.
        self._open_hooks.append(optimizer.register_step_pre_hook(self._after_own_hooks))

    def _after_step(self, optimizer: Any, arguments: Any, keywords: Any) -> None:
        self._open_hooks.pop().remove()

    def _after_own_hooks(self, optimizer: Any, arguments: Any, keywords: Any) -> Any:
        closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
        if not callable(closure):
            self._record(optimizer)
            return None

        def recorded() -> Any:
            loss = closure()
            self._record(optimizer)
            return loss

        if len(arguments) > 1:
            return (optimizer, recorded, *arguments[2:]), keywords
        return arguments, {**keywords, "closure": recorded}

    def _record(self, optimizer: Any) -> None:
        current = {weight: name for name, weight in plain_parameters(self._model)}
        self.names.update(current)
        rates = {
            weight: rate for weight, rate in learning_rates(optimizer).items() if weight.grad is not None
        }
        held = {weight for group in optimizer.param_groups for weight in group["params"]}
        self.has_stale_optimizer |= bool((held & self._original) - current.keys())
        gradients = {weight: weight.grad.detach().clone() for weight in rates}
        if not self._coming.forwards.passes and all(map(_is_zero, gradients.values())):
            return  # a step that only makes the optimizer allocate its state, as checkpointing takes
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # a fused optimizer unscales them
            gradients = {weight: gradient / float(scale) for weight, gradient in gradients.items()}
        is_nested = len(self._open_hooks) > 1
        if not self._steps or (not is_nested and self._steps[-1].gradients.keys() & gradients.keys()):
            self._steps.append(Observation(self._coming.forwards))
        step = self._steps[-1]
        step.gradients.update(gradients)
        step.rates.update(rates)
        step.clipping.update(self._coming.clipping)
        step.optimizers.add(type(optimizer))
        self._coming = Observation()

    def _engine_step(self, take_step: Callable[..., None]) -> Callable[..., None]:
        """DeepSpeed clips by itself, and gives its optimizer flat partitions."""

        def taken(engine: Any, *arguments: Any, **keywords: Any) -> None:
            gradients = _engine_gradients(engine)
            take_step(engine, *arguments, **keywords)
            if not (self._steps and engine.was_step_applied()):
                return
            self.names.update({weight: name for name, weight in plain_parameters(engine)})
            norm = math.hypot(*map(norm_of, gradients.values()))
            factor = clipping_factor(norm, engine.gradient_clipping())
            for weight, gradient in gradients.items():
                self._steps[-1].gradients[weight] = gradient * factor
                if engine.gradient_clipping():
                    self._steps[-1].clipping[weight] = factor

        return taken


class _Unobserved:
    def before_forward(self, *arguments: Any) -> None:
        pass

    after_forward = before_forward


def learning_rates(optimizer: Any) -> dict[Tensor, float]:
    """By parameter. Some optimizers choose their own, and have none to show."""
    return {
        weight: float(group.get("lr") or 0.0)
        for group in optimizer.param_groups
        for weight in group["params"]
    }


def sample_of(output: Any) -> Tensor | None:
    """Some elements of the largest tensor in a model's output, by which to know that pass again."""
    import torch
    from torch.utils._pytree import tree_leaves

    tensors = [leaf for leaf in tree_leaves(output) if type(leaf) is torch.Tensor and leaf.requires_grad]
    if not tensors:
        return None
    flat = max(tensors, key=torch.numel).detach().flatten()
    return flat[:: len(flat) // _SAMPLED + 1].to("cpu", copy=True)


def _is_recorded() -> bool:
    import torch

    return not torch.compiler.is_compiling() and torch.is_grad_enabled()


def _is_zero(gradient: Tensor) -> bool:
    return not (gradient.to_local() if hasattr(gradient, "to_local") else gradient.to_dense()).any()


def _engine_gradients(engine: Any) -> dict[Tensor, Tensor]:
    """The whole gradients of the parameters that the engine trains, without fp16's loss scale."""
    read = sys.modules["deepspeed"].utils.safe_get_full_grad
    wrapper = engine.optimizer
    scale = 1.0
    if engine.fp16_enabled():
        scale = float(getattr(wrapper, "loss_scale", None) or wrapper.cur_scale)
    # Each of DeepSpeed's optimizers keeps the model's parameters under a name of its own.
    kept = [getattr(wrapper, name, None) for name in ("bit16_groups", "bf16_groups", "fp16_groups")]
    groups = next(filter(None, kept), None) or [group["params"] for group in wrapper.param_groups]
    gradients = {weight: read(weight) for group in groups for weight in group if weight.requires_grad}
    return {
        weight: gradient.detach().to_dense().float() / scale
        for weight, gradient in gradients.items()
        if gradient is not None
    }
