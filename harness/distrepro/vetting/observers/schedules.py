"""Finds the learning-rate schedulers, where each ends, and how far each has got."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import lr_scheduler

from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.notes import Schedule
from distrepro.vetting.on_ranks.callers import user_line
from distrepro.vetting.on_ranks.state import RankState

_LONGEST = 10**8
_GROWTH = 1.05


class Schedules:
    def __init__(self, state: RankState) -> None:
        self._state = state
        self._made: dict[Any, str] = {}
        self._told: list[Any] = []
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.SequentialLR):
            wrap(kind, "__init__", self._make)

    def positions(self) -> list[float]:
        """A schedule is described when it is first asked for, since it is whole only then."""
        parts = [part for each in self._made for part in getattr(each, "_schedulers", ())]
        for each, line in self._made.items():
            if each not in parts and each not in self._told:
                self._told.append(each)
                self._state.tell(Schedule(line, type(each).__name__, _horizon(each)))
        return [float(each.last_epoch) for each in self._told]

    def _make(self, initialise: Any, scheduler: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialise(scheduler, *arguments, **keywords)
        self._made[scheduler] = user_line()


def _horizon(scheduler: Any) -> int | None:
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        last = _horizon(scheduler._schedulers[-1])
        return last and int(last + scheduler._milestones[-1])
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        return end_of_decay(scheduler.lr_lambdas[0])
    if isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.start_factor < scheduler.end_factor:
        return None  # a warm-up
    ends = (getattr(scheduler, name, None) for name in ("T_max", "total_steps", "total_iters"))
    return next((int(end) for end in ends if isinstance(end, int | float) and end > 0), None)


def end_of_decay(factor: Callable[[int], float]) -> int | None:
    """The step at which a factor that has been falling steadily stops. None if it never does."""

    def at(step: int) -> float:
        try:
            return float(factor(step))
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):  # past its end
            return math.inf

    earlier = step = falls = 0
    while step < _LONGEST:
        later = max(step + 1, int(step * _GROWTH))
        if at(later) < at(step):
            falls += 1
        elif falls > 2:
            return _lowest(at, earlier, later)
        else:
            falls = 0
        earlier, step = step, later
    return None


def _lowest(at: Callable[[int], float], low: int, high: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if at(middle + 1) < at(middle) else (low, middle)
    return low
