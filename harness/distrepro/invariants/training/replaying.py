"""Computes the loss of any rank's micro-batch as that rank did: with its random numbers and its precision."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from distrepro.invariants.exchange import gather
from distrepro.invariants.training.models import moved
from distrepro.invariants.training.norms import HALF_PRECISION_TOLERANCE, Tensor, tensor_difference
from distrepro.invariants.training.observing import ForwardPass, Forwards, sample_of
from distrepro.invariants.training.randomness import random_state, set_random_state
from distrepro.invariants.training.sizes import is_empty

_NOT_REPLAYED = (
    "the model or its loss draws random numbers, and one process could not draw the same: "
    "call the model on each micro-batch in the order of batches, neither compiled nor split across ranks, "
    "or set its dropout to 0"
)
_OWN_RANDOMNESS = (
    "the loss of one batch differs from call to call, as with a random generator of its own: "
    "use torch's global one, or put the random numbers in the batches"
)
COMMUNICATES = (
    "the model or its loss communicates, as synchronised batch normalisation does, "
    "so one process cannot compute it: check a model that does not"
)


@dataclass(frozen=True)
class MicroBatch:
    data: Any
    rank: int
    index: int  # among that rank's, in this step
    forwards: Forwards  # all that rank's
    passes: Sequence[ForwardPass]  # and those that were on this batch


def all_ranks_micro_batches(
    shares: Iterable[Sequence[Any]], own: Forwards, device: Any, group: Any
) -> list[MicroBatch]:
    """The first rank's come last, so that the one process ends with that rank's buffers."""
    by_rank = list(zip(gather(own, group).items(), shares, strict=True))
    return [
        batch
        for (rank, forwards), share in reversed(by_rank)
        for batch in _micro_batches(rank, moved(share, device), forwards)
    ]


def _micro_batches(rank: int, batches: Sequence[Any], forwards: Forwards) -> list[MicroBatch]:
    """Deals a rank's forward passes out evenly among its batches. A loop may skip those that are empty."""
    used = list(range(len(batches)))
    if used and len(forwards.passes) % len(used):
        used = [index for index in used if not is_empty(batches[index])]
    each = len(forwards.passes) // max(len(used), 1)
    passes = {index: forwards.passes[place * each : (place + 1) * each] for place, index in enumerate(used)}
    return [
        MicroBatch(data, rank, index, forwards, passes.get(index, ())) for index, data in enumerate(batches)
    ]


class ReplayedLoss:
    """The loss for one step, to call with the model and each `MicroBatch` of a rank in turn.

    Every rank starts from the buffers that the model has when this is made, as under DDP.
    """

    def __init__(self, loss: Callable[[Any, Any], Any], model: Any) -> None:
        self.half_precision: Any = None  # the dtype, if any part of the loss was computed in one
        self.was_left_in_evaluation = False
        self._loss = loss
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self._last: MicroBatch | None = None
        self._draws = self._communicates = False
        self._outputs: dict[tuple[int, int], list[tuple[Any, Any]]] = {}  # ours and theirs, at first call

    def __call__(self, model: Any, batch: MicroBatch) -> Tensor:
        import torch

        if self._last is None or batch.rank != self._last.rank or batch.index <= self._last.index:
            self._start_rank(model, batch)
        self._last = batch
        if batch.passes and batch.passes[0].is_training and not model.training:
            model.train()  # as Trainer does to a model that was loaded for evaluation
        self.was_left_in_evaluation |= any(model.training and not each.is_training for each in batch.passes)
        collectives = _collectives_so_far()
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            weight = next(model.parameters())
            if batch.forwards.autocast and weight.dtype == torch.float32:
                stack.enter_context(torch.autocast(weight.device.type, batch.forwards.autocast))
            value = self._replayed(model, batch)
        self._communicates |= _collectives_so_far() != collectives
        self.half_precision = self.half_precision or _half_precision_in(value)
        return value

    def obstacle(self, model: Any, batch: MicroBatch) -> str | None:
        """Why one process may differ from sound training, if there is a reason."""
        if self._communicates:
            return COMMUNICATES
        if not self.is_repeatable(model, batch):
            return _OWN_RANDOMNESS
        tolerance = HALF_PRECISION_TOLERANCE if self.half_precision else 1e-4
        if self._draws and not self.was_left_in_evaluation:
            for pairs in self._outputs.values():
                if not pairs or any(_differ(ours, theirs, tolerance) for ours, theirs in pairs):
                    return _NOT_REPLAYED
        return None

    def is_repeatable(self, model: Any, batch: MicroBatch) -> bool:
        self._last = None
        first, second = self(model, batch), self(model, batch)
        return not (first.isfinite().all() and tensor_difference(first, second, 1e-6))

    def _start_rank(self, model: Any, batch: MicroBatch) -> None:
        set_random_state(batch.forwards.random_state)
        for name, buffer in model.named_buffers():
            start = self._buffers.get(name, buffer)
            if buffer.shape == start.shape and not buffer.equal(start):  # a cache that has grown stays
                buffer.detach().copy_(start)

    def _replayed(self, model: Any, batch: MicroBatch) -> Tensor:
        import torch

        pairs: list[tuple[Any, Any]] = []
        last_state = random_state()

        def before(*arguments: Any) -> None:
            nonlocal last_state
            if torch.is_grad_enabled() and len(pairs) < len(batch.passes):
                self._draws |= random_state() != last_state
                set_random_state(batch.passes[len(pairs)].random_state)
                last_state = random_state()

        def after(module: Any, arguments: Any, output: Any) -> None:
            if torch.is_grad_enabled() and len(pairs) < len(batch.passes):
                pairs.append((sample_of(output), batch.passes[len(pairs)].output))

        with ExitStack() as stack:
            if batch.passes:
                stack.enter_context(model.register_forward_pre_hook(before))
                stack.enter_context(model.register_forward_hook(after))
            value = self._loss(model, batch.data)
        self._draws |= random_state() != last_state
        self._outputs.setdefault((batch.rank, batch.index), pairs)
        return value


def _differ(ours: Tensor | None, theirs: Tensor | None, tolerance: float) -> bool:
    return ours is None or theirs is None or bool(tensor_difference(theirs, ours, tolerance))


def _collectives_so_far() -> int:
    import torch.distributed as distributed

    if distributed.get_backend() not in ("gloo", "nccl"):  # others may not count them
        return 0
    return int(distributed.group.WORLD._get_sequence_number_for_group())


def _half_precision_in(loss: Tensor) -> Any:
    import torch

    waiting, seen = [loss.grad_fn], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            for output in node._input_metadata:
                if output.dtype in (torch.bfloat16, torch.float16):
                    return output.dtype
            waiting += [source for source, _ in node.next_functions]
    return None
