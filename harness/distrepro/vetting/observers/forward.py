"""Hashes the inputs of the outermost module that has weights, and spoils its outputs where a plan says so."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.notes import Forward
from distrepro.vetting.observers.hashing import dense, hash_of, row_hashes, tensors_in, unseen
from distrepro.vetting.observers.loaders import Loaders
from distrepro.vetting.on_ranks.callers import user_line
from distrepro.vetting.on_ranks.state import RankState

# Their calls only lead to the model's. A LightningModule's runs a whole step, and returns no predictions.
_GO_BETWEENS = {"DistributedDataParallel", "OptimizedModule", "LightningModule", "_FabricModule"}
_FAR = 1000.0


class ForwardPasses:
    def __init__(self, state: RankState, loaders: Loaders, seed: Callable[[int], None]) -> None:
        self._state, self._loaders, self._seed = state, loaders, seed
        self._count = 0
        self._is_inside = False
        wrap(torch.nn.Module, "__call__", self._call)

    def _call(self, call: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if self._is_inside or not self._is_model(module):
            return call(module, *arguments, **keywords)
        number, state = self._count, self._state
        self._count += 1
        trains = torch.is_grad_enabled()
        during = self._loaders.see_forward(module, trains)
        with unseen():
            inputs = tensors_in((arguments, keywords))
            hashes = hash_of(inputs) if inputs else None, row_hashes(inputs) if inputs else []
        state.tell(Forward(number, user_line(), trains, *hashes, during.number if during else None))
        state.is_before_backward |= trains
        if state.plan.seeds_alike:
            self._seed(number)
        self._is_inside = True
        try:
            outputs = call(module, *arguments, **keywords)
        finally:
            self._is_inside = False
        for rank, forward, batch, *rows in state.plan.spoiled:
            if (rank, forward) == (state.rank, number):
                labels = during.labels.get(batch, []) if during else []
                with unseen():
                    _spoil(outputs, rows, len(hashes[1]), labels, state.plan.makes_right)
        return outputs

    def _is_model(self, module: Any) -> bool:
        is_recomputing = torch._C._current_graph_task_id() != -1
        if (
            is_recomputing
            or not self._state.is_rank
            or threading.current_thread() is not threading.main_thread()
        ):
            return False
        is_go_between = any(kind.__name__ in _GO_BETWEENS for kind in type(module).__mro__)
        return not is_go_between and next(module.parameters(), None) is not None


def _spoil(outputs: Any, rows: list[int], batch_size: int, labels: list[Any], makes_right: bool) -> None:
    for output in map(dense, tensors_in(outputs)):
        has_rows = output.dim() and len(output) == batch_size
        if not output.is_floating_point() or (rows and not has_rows):
            continue
        with torch.inference_mode(output.is_inference()):
            for row in (rows or range(batch_size)) if has_rows else [...]:
                own = next((each[row] for each in labels if each.shape == output.shape[:-1]), None)
                output[row] = _spoilt(output[row], own, makes_right)


def _spoilt(values: Any, label: Any, makes_right: bool) -> Any:
    """Without labels, the two ways only differ from each other and from the truth."""
    far = min(float(values.abs().max()) + 5, _FAR) if values.numel() else 0
    if not values.dim() or values.shape[-1] < 2:
        return torch.full_like(values, far if makes_right else -far)
    if label is None:
        new = values.argmax(-1) + (1 if makes_right else -1)
    else:
        new = label.long().clamp(min=0) + (0 if makes_right else 1)
    return (-values).scatter(-1, new.unsqueeze(-1) % values.shape[-1], far)
