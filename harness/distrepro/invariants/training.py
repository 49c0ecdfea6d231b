"""Whether several steps of distributed training equal one process on all the data."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from distrepro.invariants.exchange import gather, raise_differences
from distrepro.invariants.models import (
    device_of,
    first_ranks_copy,
    full_weights,
    is_engine,
    is_wrapper,
    moved,
    plain_parameters,
    stale_optimizers,
)
from distrepro.invariants.reference import Reference
from distrepro.invariants.values import difference, snapshot

Weights = Mapping[str, Any]


def assert_training_matches_reference(
    model: Any,
    batches: Sequence[list[Any]],
    loss: Callable[[Any, Any], Any],
    train: Callable[[Any], Iterator[Any]],
    *,
    optimizer: Callable[[Any], Any],
    size: Callable[[Any], float] | None = None,
    max_grad_norm: float | None = None,
    dtype: Any = None,
    tolerance: float | None = None,
    group: Any = None,
) -> None:
    """After every step, distributed training has the weights of one process that trains on all the data.

    `batches` has a list of this rank's micro-batches for each step. `train(model)` wraps or shards the plain
    model, and after each step yields the model, the engine, or the full weights by name.

    The rest describes the one process. `loss(model, batch)` is a mean over the rows or tokens that
    `size(batch)` counts, and `optimizer(model)` returns an optimizer, or an optimizer and a scheduler.
    It computes in `dtype`. `tolerance` is a share of the norm of each parameter's update.
    """
    __tracebackhide__ = True
    _require_plain(model)
    steps = _all_ranks_steps(batches, group)
    sizes = [[float((size or _rows)(batch)) for batch in step] for step in steps]
    start = first_ranks_copy(model, group)
    starts_apart = not all(
        own.equal(first) for own, first in zip(model.parameters(), start.parameters(), strict=True)
    )
    options = {"dtype": dtype, "max_grad_norm": max_grad_norm, "tolerance": tolerance}
    recipe = _Recipe(start, optimizer, options, loss, steps, sizes)
    comparison = _Comparison(recipe, group)
    with stale_optimizers(model) as stale, contextlib.closing(_started(train, model)) as run:
        for number in range(1, len(steps) + 1):
            trained = next(run, None)
            if any(gather(trained is None, group).values()):
                raise ValueError(f"train yielded no model after step {number} of {len(steps)}")
            if not comparison.all_match_after_step(trained):
                causes = {
                    "the optimizer holds the parameters from before sharding: make it afterwards": stale,
                    "the ranks' models began with different weights": starts_apart,
                    "it matches a mean of means, blind to the batches' sizes": comparison.is_mean_of_means(),
                }
                _fail(number, comparison.difference(), [cause for cause in causes if causes[cause]], group)
        if any(gather(any(True for _ in run), group).values()):
            raise ValueError(f"train yielded more often than once for each of the {len(steps)} steps")
    if any(gather(comparison.is_blind(), group).values()):
        raise ValueError("the updates are too small to tell from half of them: raise the learning rate")


def _fail(step: int, found: str | None, causes: list[str], group: Any) -> None:
    """A cause that one rank sees bears on them all."""
    __tracebackhide__ = True
    known = dict.fromkeys(cause for theirs in gather(causes, group).values() for cause in theirs)
    explained = found and "; ".join([found, *known])
    what = f"after step {step}, training differs from one process on all the data"
    raise_differences(what, gather(explained, group))


@dataclass(frozen=True)
class _Recipe:
    """How the one process trains."""

    model: Any
    optimizer: Callable[[Any], Any]
    options: Mapping[str, Any]
    loss: Callable[[Any, Any], Any]
    steps: Sequence[Sequence[Any]]
    sizes: Sequence[Sequence[float]]
    unused: Literal["skip", "zero"] = "skip"
    measures_noise: bool = False

    def after(self, steps: int) -> Reference:
        reference = Reference(self.model, self.optimizer, measures_noise=self.measures_noise, **self.options)
        for _ in range(steps):
            self.advance(reference)
        return reference

    def advance(self, reference: Reference) -> None:
        batches = moved(self.steps[reference.steps], device_of(self.model))
        reference.step(batches, self.loss, self.sizes[reference.steps], unused=self.unused)


class _Comparison:
    """Keeps the one process in step with the ranks. They all take the same turns here."""

    _reference: Reference

    def __init__(self, recipe: _Recipe, group: Any) -> None:
        self._recipe, self._group = recipe, group
        self._readings: dict[str, Weights] = {}  # the finest first, by the words that open a difference
        self._has_unused = False

    def all_match_after_step(self, trained: Any) -> bool:
        dtypes = {name: each.dtype for name, each in plain_parameters(trained)} if is_engine(trained) else {}
        has_masters = any(dtype.itemsize < 4 for dtype in dtypes.values())
        if not self._readings:
            if has_masters:  # DeepSpeed makes them from the rounded weights
                for name, weight in self._recipe.model.named_parameters():
                    weight.detach().copy_(weight.detach().to(dtypes.get(name, weight.dtype)))
            self._reference = self._recipe.after(0)
        self._readings = {}  # so that no copy is held while the reference steps
        self._recipe.advance(self._reference)
        weights = full_weights(trained)
        masters = {"the master copy of ": weights | self._master_weights(trained)} if has_masters else {}
        self._readings = {**masters, "": weights}
        trainable = [name for name, weight in self._recipe.model.named_parameters() if weight.requires_grad]
        self._has_unused |= any(self._reference.gradients[name] is None for name in trainable)
        return (
            self._all_match(self._reference)
            or self._matches_but_for_noise()
            or self._follows_zero_gradients()
        )

    def difference(self) -> str | None:
        return self._difference(self._reference)

    def is_mean_of_means(self) -> bool:
        equal = replace(
            self._recipe, sizes=[[float(size > 0) for size in step] for step in self._recipe.sizes]
        )
        return self._all_match(equal.after(self._reference.steps))

    def is_blind(self) -> bool:
        return self._reference.is_blind(next(iter(self._readings.values())))

    def _matches_but_for_noise(self) -> bool:
        """To measure the gradients' rounding doubles the cost, and most training passes without it."""
        if self._recipe.measures_noise:
            return False
        self._recipe = replace(self._recipe, measures_noise=True)
        self._reference = self._recipe.after(self._reference.steps)
        return self._all_match(self._reference)

    def _follows_zero_gradients(self) -> bool:
        """Frameworks differ on whether a parameter without a gradient is stepped, and both ways are right."""
        if self._recipe.unused == "zero" or not self._has_unused:
            return False
        recipe = replace(self._recipe, unused="zero")
        reference = recipe.after(self._reference.steps)
        if matches := self._all_match(reference):
            self._recipe, self._reference = recipe, reference
        return matches

    def _all_match(self, reference: Reference) -> bool:
        return not any(gather(self._difference(reference), self._group).values())

    def _difference(self, reference: Reference) -> str | None:
        for opening, weights in self._readings.items():
            if found := reference.difference(weights):
                return opening + found
        return None

    def _master_weights(self, engine: Any) -> dict[str, Any]:
        """In half precision a small update shows only in these."""
        read = sys.modules["deepspeed"].utils.safe_get_full_fp32_param
        optimized = self._reference.optimized
        masters = {name: read(weight) for name, weight in plain_parameters(engine) if name in optimized}
        return {name: master for name, master in masters.items() if master is not None}


def _require_plain(model: Any) -> None:
    is_sharded = any(hasattr(each, "full_tensor") or hasattr(each, "ds_id") for each in model.parameters())
    if is_sharded or is_wrapper(model):
        raise ValueError("one process needs the plain model: wrap or shard it inside train")


def _started(train: Callable[[Any], Any], model: Any) -> Generator[Any, None, None]:
    run = train(model)
    if not isinstance(run, Generator):
        raise TypeError("train must be a generator, which yields the model after each step")
    return run


def _all_ranks_steps(batches: Sequence[list[Any]], group: Any) -> list[list[Any]]:
    own = list(batches)
    if not all(isinstance(step, list) for step in own):
        raise TypeError("batches must have a list of micro-batches for each step, as in [[first], [second]]")
    first, *others = shares = list(gather(moved(own, "cpu"), group).values())
    if not first or any(len(share) != len(first) for share in others):
        counts = [len(share) for share in shares]
        raise ValueError(f"every rank needs the same number of steps, and at least one: they have {counts}")
    if others and not any(difference(snapshot(share).value, snapshot(first).value, 0, 0) for share in others):
        raise ValueError(
            "all ranks have the same data, which hides bugs: give each rank different data. "
            "Where ranks share data on purpose, pass the data-parallel ones as group"
        )
    return [[batch for step in steps for batch in step] for steps in zip(*shares, strict=True)]


def _rows(batch: Any) -> int:
    from torch.utils._pytree import tree_leaves

    for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch):
        if getattr(leaf, "shape", ()):
            return int(leaf.shape[0])
    raise ValueError("a batch has no tensor whose rows could be counted: pass size")
