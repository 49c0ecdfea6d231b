"""Works out the scale that each term of the loss has in the gradient that the optimizer gets.

A step's gradient is `factor` times the sum of the ranks' own. A term of the loss then has the scale `factor`
times the sum of its weights over ranks and micro-batches, which is 1 for a true mean.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_high

from distrepro.grouping import grouped
from distrepro.vetting.judges.common import is_near
from distrepro.vetting.notes import Batch, Step, Term
from distrepro.vetting.recording import Recording


@dataclass(frozen=True)
class Scale:
    key: Hashable  # the same in each step
    value: float
    term: Term
    micro_batches: int

    @property
    def is_exact(self) -> bool:
        """Of a sum that is written by hand, it is not known what counts as a sample."""
        return bool(self.term.function) or self.term.is_mean


def batches_per_step(run: Recording, optimizer: int) -> int:
    """From any one loader. It is 0 without a loader."""
    steps = (
        Counter(each.during for each in batches if run.passes[0][each.during].trains)
        for batches in run.by_step(Batch, optimizer)
    )
    return median_high([max(each.values()) for each in steps if each] or [0])


def terms_by_step(run: Recording, optimizer: int) -> list[dict[Hashable, list[Term]]]:
    """Each term with its like of the other ranks and micro-batches."""
    steps = run.steps(optimizer)
    # A loop that accumulates may have one call of `backward` under `no_sync()`, and another for the last.
    accumulates = batches_per_step(run, optimizer) > 1 or any("no_sync" in own.sync_lines for own in steps[0])

    def key(term: Term) -> Hashable:
        return None if accumulates else term.backward_line, term.number, term.function

    return [grouped((Term(*term) for own in step for term in own.terms), key) for step in steps]


def scales(run: Recording, optimizer: int) -> list[Scale]:
    """The largest first. Where the terms' weights change, as under mixup, their sum may still be steady."""
    steps = run.steps(optimizer)
    found = [
        [Scale(key, factor * _weight(like), like[0], len(like) // len(step)) for key, like in terms.items()]
        for step, terms in zip(steps, terms_by_step(run, optimizer) if steps else (), strict=True)
        if (factor := _factor(step))
    ]
    sums = (replace(own[0], key=None, value=sum(each.value for each in own)) for own in found if own)
    return _steady(each for own in found for each in own) or _steady(sums)


def _weight(terms: Sequence[Term]) -> float:
    return sum(term.weight * (1 if term.is_mean else term.counted) for term in terms)


def _factor(step: Sequence[Step]) -> float | None:
    """A gradient that several ranks hold counts once, and the shards of one add up."""
    if step[0].factor:
        return step[0].factor
    by_parameter = [set(map(tuple, held)) for held in zip(*(own.synced for own in step), strict=False)]
    if any(len(held) > 1 and not is_shard for held in by_parameter for _, _, is_shard in held):
        return None  # the ranks' gradients have not been put together
    synced = sum(total for held in by_parameter for _, total, _ in held)
    local, size = sum(own.local_sum for own in step), sum(own.local_norm for own in step)
    return synced / local if abs(local) > 0.02 * size > 0 else None  # else rounding decides it


def _steady(found: Iterable[Scale]) -> list[Scale]:
    """Those that are the same in most steps. The last of an epoch may be short."""
    steady = []
    for own in grouped(found, lambda scale: scale.key).values():
        term = own[0].term
        tolerance = 0.03 if term.is_mean or (term.counted == term.size and own[0].is_exact) else 0.15
        alike = ([each for each in own if is_near(each.value, one.value, tolerance)] for one in own)
        best = max(alike, key=len)
        if len(best) >= max(2, 0.6 * len(own)) and best[0].value > 0:
            most = max(each.micro_batches for each in best)
            steady.append(replace(best[0], value=median(each.value for each in best), micro_batches=most))
    return sorted(steady, key=lambda scale: -scale.value)
