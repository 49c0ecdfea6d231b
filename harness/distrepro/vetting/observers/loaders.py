"""Follows each pass over a loader, and cuts it short. The rest of a cut epoch's indices are still read."""

import itertools
import operator
import weakref
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.notes import Batch, PassEnded, PassStarted, PassTrains
from distrepro.vetting.observers import datasets
from distrepro.vetting.observers.hashing import hash_of, tensors_in, unseen
from distrepro.vetting.on_ranks.callers import user_line
from distrepro.vetting.on_ranks.state import RankState

_LONG_EPOCHS = 3  # later ones get one step, so that the script's end comes within reach
_MOST_DATASETS = 8
_MOST_INDICES = 2_000_000
_KEPT_BATCHES = 3  # frameworks fetch ahead


@dataclass(eq=False)
class Pass:
    loader: Any
    iterator: weakref.ref[Any]  # one that served only for a look at a batch is gone
    number: int = -1  # from its first batch on
    ordinal: int = 0  # among the passes over its dataset
    sampler: Any = None
    indices: list[Any] = field(default_factory=list)
    labels: dict[int, list[Any]] = field(default_factory=dict)  # the latest batches' tensors of integers
    batches: int = 0
    forwards: int = 0
    models: dict[int, bool] = field(default_factory=dict)  # by id: whether it fed them in training mode
    first_step: int = 0
    at_first_forward: int = 0  # the batches that had been fetched by then
    at_steps: dict[int, int] = field(default_factory=dict)  # the same for each of its steps
    epoch: int | None = None  # among the passes that train; None for the others
    has_ended: bool = False

    @property
    def is_open(self) -> bool:
        """Persistent workers keep their iterator for the next pass."""
        return not self.has_ended and getattr(self.iterator(), "followed", None) is self

    def has_evaluated(self, model: Any) -> bool:
        """A model that generates what it then trains on runs many times, and in training mode."""
        return id(model) in self.models and (not self.models[id(model)] or self.forwards == self.batches)


class Loaders:
    def __init__(self, state: RankState) -> None:
        self._state = state
        self._current: Pass | None = None  # it gave the latest batch
        self._passes: list[Pass] = []
        self._fetched: set[Pass] = set()  # since the last forward pass
        self._in_graph: set[Pass] = set()  # their batches went into a forward pass that trains
        self._datasets: list[Any] = []
        for kind in (DataLoader, DistributedSampler):
            wrap(kind, "__init__", _with_line)
        wrap(_BaseDataLoaderIter, "__init__", self._begin)
        wrap(_BaseDataLoaderIter, "_reset", self._begin)
        wrap(_BaseDataLoaderIter, "_next_index", self._next_index)
        wrap(_BaseDataLoaderIter, "__next__", self._next)
        state.at_end.append(self._leave_all)

    def see_forward(self, model: Any, trains: bool) -> Pass | None:
        """Returns the pass that feeds it."""
        if trains and self._current:
            self._current = self._source_of_training(model, self._current)
        if self._current:
            self._current.forwards += 1
            self._current.models[id(model)] = model.training
            if trains:
                self._in_graph |= {
                    each for each in self._fetched if each.iterator() is not None and not each.forwards
                } | {self._current}
        for each in self._fetched:
            each.at_first_forward = each.at_first_forward or each.batches
        self._fetched.clear()
        return self._current

    def _source_of_training(self, model: Any, latest: Pass) -> Pass | None:
        """The latest batch may be an evaluation's, and this one be older, or come from no loader at all."""
        if latest.epoch is not None or latest in self._in_graph or not latest.forwards:
            return latest
        others = (each for each in reversed(self._passes) if each is not latest and each.is_open)
        waiting = next((each for each in others if each.epoch is not None or not each.forwards), None)
        # Its first batches may also have fed a teacher, or generation, and now train.
        went_on = latest.batches > latest.at_first_forward
        if latest.is_open:
            return waiting if waiting and went_on else latest
        return waiting if waiting or went_on or latest.has_evaluated(model) else latest

    def see_backward(self) -> None:
        for each in sorted(self._in_graph, key=lambda each: each.number):
            if each.epoch is None:
                each.epoch = sum(other.epoch is not None for other in self._like(each))
                self._state.tell(PassTrains(each.number))
        self._in_graph.clear()

    def _like(self, own: Pass) -> list[Pass]:
        return [each for each in self._passes if _line(each.loader) == _line(own.loader)]

    def _begin(self, start: Any, iterator: Any, loader: Any, /, *arguments: Any, **keywords: Any) -> None:
        iterator.followed = Pass(loader, weakref.ref(iterator))
        start(iterator, loader, *arguments, **keywords)

    def _next_index(self, fetch: Any, iterator: Any) -> Any:
        index = fetch(iterator)
        iterator.followed.indices.append(index)
        return index

    def _next(self, fetch: Any, iterator: Any) -> Any:
        own, state = iterator.followed, self._state
        if not state.is_rank:
            return fetch(iterator)
        if own.number < 0:
            self._announce(own, iterator)
        if self._is_long_enough(own):
            self._end(own, "cut")
            raise StopIteration
        try:
            batch = fetch(iterator)
        except StopIteration:
            self._end(own, "exhausted")
            raise
        with unseen():
            state.tell(Batch(own.batches, own.number, hash_of(batch)))
            if state.plan.spoiled:
                own.labels[own.batches] = [each for each in tensors_in(batch) if not each.is_floating_point()]
                own.labels.pop(own.batches - _KEPT_BATCHES, None)
        own.batches += 1
        self._current, state.is_before_backward = own, False
        self._fetched.add(own)
        return batch

    def _announce(self, own: Pass, iterator: Any) -> None:
        loader, state = own.loader, self._state
        own.number, own.first_step, own.sampler = len(self._passes), state.steps, iterator._sampler_iter
        own.ordinal = sum(each.loader.dataset is loader.dataset for each in self._passes)
        self._passes.append(own)
        self._in_graph.clear()
        number = next((at for at, each in enumerate(self._datasets) if each is loader.dataset), None)
        if number is None:
            number = len(self._datasets)
            self._datasets.append(loader.dataset)
            if state.plan.reads_data and number < _MOST_DATASETS:
                state.tell(datasets.survey(number, loader, state.plan.tries_set_epoch))
        lines = _line(loader), datasets.sampler_line(loader) or _line(loader)
        state.tell(PassStarted(own.number, *lines, number, _length(loader), loader.num_workers))

    def _is_long_enough(self, own: Pass) -> bool:
        plan = self._state.plan
        if own.has_ended or own.batches == _length(own.loader):
            return own.has_ended and own.batches != _length(own.loader)
        if own.epoch is None:
            return bool(own.forwards and 0 < plan.eval_batches <= own.batches and not self._in_graph & {own})
        steps = plan.epoch_steps if own.epoch < _LONG_EPOCHS else min(plan.epoch_steps, 1)
        if made := self._state.steps - own.first_step:
            own.at_steps.setdefault(made, own.batches)
        return 0 < steps <= made and self._has_given_whole_steps(own)

    def _has_given_whole_steps(self, own: Pass) -> bool:
        """A loop that fetches ahead holds part of a step, whose gradient would leak into the next epoch."""
        if own.at_first_forward <= 1:
            return True
        pairs = (pair for each in self._like(own) for pair in itertools.pairwise(each.at_steps.values()))
        sizes = {later - earlier for earlier, later in pairs if later > earlier}
        return len(sizes) > 1 or any(own.batches % size == 0 for size in sizes)

    def _end(self, own: Pass, how: Literal["exhausted", "cut", "left"]) -> None:
        if not own.has_ended:
            own.has_ended = True
            is_wanted = own.ordinal <= _LONG_EPOCHS or self._state.plan.eval_batches == 0
            self._state.tell(PassEnded(own.number, how, _whole_epoch(own) if is_wanted else None))
            own.sampler, own.indices = None, []

    def _leave_all(self) -> None:
        for each in self._passes:
            self._end(each, "left")


def _with_line(initialise: Any, made: Any, /, *arguments: Any, **keywords: Any) -> None:
    initialise(made, *arguments, **keywords)
    vars(made)["made_at"] = user_line()


def _line(loader: Any) -> str:
    return str(vars(loader).get("made_at", ""))


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _whole_epoch(own: Pass) -> list[list[int]] | None:
    """None for a stream, for a sampler without end, and for indices that are no numbers."""
    if isinstance(own.loader.dataset, IterableDataset):
        return None
    found, total = [], 0
    most = _MOST_INDICES if _length(own.loader) else _MOST_INDICES // 100
    for batch in itertools.chain(own.indices, own.sampler or ()):
        try:
            found.append(
                [*map(operator.index, batch)] if hasattr(batch, "__len__") else [operator.index(batch)]
            )
        except TypeError:
            return None
        if (total := total + len(found[-1]) + 1) > most:
            return None
    return found
