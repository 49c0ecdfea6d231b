"""Measures a backward pass: the weight that each term of the loss gets, and this rank's own gradients."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional

from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.notes import Term
from distrepro.vetting.observers.hashing import dense, hash_of, sample, tensors_in, unseen
from distrepro.vetting.on_ranks.callers import user_line
from distrepro.vetting.on_ranks.state import RankState

_LOSSES = (
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_MARK = "distrepro"


@dataclass
class BackwardPass:
    terms: list[Term] = field(default_factory=list)
    gradients: dict[int, tuple[float, float]] = field(default_factory=dict)  # a sum and squares, by id
    is_model_parallel: bool = False


class BackwardPasses:
    def __init__(self, state: RankState, on_backward: Callable[[], None]) -> None:
        self._state, self._on_backward = state, on_backward
        self.pending: list[BackwardPass] = []  # whose gradients have been neither applied nor cleared
        self._running: BackwardPass | None = None
        self._is_divided = False
        for name in _LOSSES:
            wrap(
                torch.nn.functional,
                name,
                partial(_marked, name, signature(getattr(torch.nn.functional, name))),
            )
        wrap(torch.autograd, "_engine_run_backward", self._backward)
        wrap(torch.optim.Optimizer, "zero_grad", self._clear)
        wrap(torch.nn.Module, "zero_grad", self._clear)
        when_imported("deepspeed.runtime.engine", self._watch_deepspeed)

    def take(self, ids: Iterable[int]) -> list[BackwardPass]:
        """The parts of the pending passes that reached these parameters."""
        taken, wanted = [], set(ids)
        for each in self.pending:
            # In the order of the pass. A set's follows addresses, so sums would round otherwise on each rank.
            if own := {key: each.gradients.pop(key) for key in list(each.gradients) if key in wanted}:
                taken.append(BackwardPass(each.terms, own, each.is_model_parallel))
        self.pending = [each for each in self.pending if each.gradients]
        return taken

    def _clear(self, clear: Any, holder: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if self.pending and isinstance(holder, torch.nn.Module):
            self.take(id(each) for each in holder.parameters() if each.grad is not None)
        elif self.pending:
            self.take(
                id(each) for group in holder.param_groups for each in group["params"] if each.grad is not None
            )
        return clear(holder, *arguments, **keywords)

    def _backward(self, run: Any, roots: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not keywords.get("accumulate_grad") or not self._state.is_rank:  # as for `autograd.grad`
            return run(roots, *arguments, **keywords)
        outer = self._running  # a reentrant checkpoint runs a backward pass within another
        own = self._running = outer or BackwardPass()
        nodes = [root.grad_fn for root in tensors_in(roots) if root.grad_fn]
        hooks = [node.register_prehook(partial(_add, own, id(node.variable))) for node in _parameters(nodes)]
        if not outer:
            self._state.is_before_backward = self._is_divided = False
            self._on_backward()
            weights: dict[Any, tuple[float, float]] = {}
            hooks += [
                each[0].register_prehook(partial(_weigh, own, weights, *each)) for each in _scalars(nodes)
            ]
        try:
            return run(roots, *arguments, **keywords)
        finally:
            for hook in hooks:
                hook.remove()
            self._running = outer
            if not outer:
                reached = hash_of(sorted(own.gradients))
                own.terms = [each._replace(reached=reached) for each in own.terms]
                self.pending.append(own)

    def _watch_deepspeed(self, engine: Any) -> None:
        """Some releases divide by the accumulation steps at the model's outputs, and so after the loss."""

        def divide(hook: Any, own: Any, gradient: Any) -> Any:
            result = hook(own, gradient)
            if result is not gradient and self._running and self._running.terms and not self._is_divided:
                self._is_divided, steps = True, own.gradient_accumulation_steps()
                self._running.terms[:] = [
                    each._replace(weight=each.weight / steps) for each in self._running.terms
                ]
            return result

        if hasattr(engine.DeepSpeedEngine, "_backward_prologue_per_tensor"):
            wrap(engine.DeepSpeedEngine, "_backward_prologue_per_tensor", divide)


def _marked(name: str, parameters: Any, loss: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Leaves on the result's node what the graph does not tell."""
    result = loss(*arguments, **keywords)
    with unseen():
        if getattr(result, "grad_fn", None) is None or result.dim():
            return result
        call = parameters.bind(*arguments, **keywords)
        call.apply_defaults()
        target = dense(call.arguments["target"])
        size = counted = target.numel()
        if "ignore_index" in call.arguments and not target.is_floating_point():
            counted = int((target != call.arguments["ignore_index"]).sum())
        is_sum = call.arguments["reduction"] == "sum" or call.arguments.get("size_average") is False
        term = Term("", 0, user_line(), name, not is_sum, size, counted, 0, 0, hash_of(sample(target)))
        result.grad_fn.metadata[_MARK] = term
    return result


def _parameters(roots: list[Any]) -> list[Any]:
    seen, waiting = set(roots), list(roots)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return [node for node in seen if isinstance(getattr(node, "variable", None), torch.nn.Parameter)]


def _scalars(roots: list[Any]) -> Iterator[tuple[Any, Any, Term | None]]:
    """From the loss down through single numbers, to the terms: the nodes that reduce a batch to one.

    Each comes with the node above it.
    """
    seen, waiting = set(), [(node, None) for node in roots if _size(node, 0) == 1]
    line, numbers = user_line(), itertools.count()
    for node, above in waiting:
        if node in seen:
            continue
        seen.add(node)
        below = [(each, _size(each, number)) for each, number in node.next_functions if each is not None]
        size, name = max((size for _, size in below), default=1), type(node).__name__
        term = node.metadata.get(_MARK)
        if not term and size > 1 and name.startswith(("Mean", "Sum")):
            term = Term("", 0, line, "", name.startswith("Mean"), size, size, 0, 0)
        if not term:  # a wrapper's node may carry the logits beside the loss
            waiting += [(each, node) for each, size in below if size == 1]
        yield node, above, term and term._replace(backward_line=line, number=next(numbers))


def _size(node: Any, number: int) -> int:
    """Of the tensor whose gradient is this input of the node."""
    shape = node._input_metadata[number].shape
    return int(torch.Size(shape).numel())


def _weigh(
    own: BackwardPass,
    weights: dict[Any, tuple[float, float]],  # by node: its own, and the lowest on the way down to it
    node: Any,
    above: Any,
    term: Term | None,
    gradients: Any,
) -> None:
    if gradients[0] is None:
        return
    with unseen():
        weight = abs(float(dense(gradients[0]).sum().real))
    before, lowest = weights.get(above, (weight, weight))
    # The root's weight comes before a GradScaler's factor.
    weights[node] = weight, math.inf if above is None else min(weight, lowest)
    if term:
        divisor = before / weight if weight and _divides_by_constant(above) else 0
        own.terms.append(term._replace(weight=weight, lowest=min(weight, lowest), divisor=divisor))


def _divides_by_constant(node: Any) -> bool:
    return type(node).__name__ == "DivBackward0" and node.next_functions[1][0] is None


def _add(own: BackwardPass, key: int, gradients: Any) -> None:
    if gradients[0] is not None:
        with unseen():
            own.is_model_parallel |= hasattr(gradients[0], "placements")
            values = dense(gradients[0])
            total, squares = own.gradients.get(key, (0.0, 0.0))
            norm = float(torch.linalg.vector_norm(values.float()))
            own.gradients[key] = total + float(values.sum(dtype=torch.float64).real), squares + norm**2
