"""Does each token of a step weigh the same, whichever batch it is in?"""

from collections.abc import Iterator, Sequence

from distrepro.grouping import grouped
from distrepro.vetting.findings import Check, Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import differ
from distrepro.vetting.judges.gradients.losses import terms_by_step
from distrepro.vetting.notes import Term
from distrepro.vetting.recording import Recording

KIND = "mean-of-means"
_MOST_SPREAD = 1.05


def judge(run: Recording, optimizer: int) -> Iterator[Judgement]:
    groups = [
        (key, counting)
        for step in terms_by_step(run, optimizer)
        for key, terms in step.items()
        if (counting := [term for term in terms if _count(term) and term.weight])
    ]
    uneven = [
        terms
        for steps in grouped(groups, lambda pair: pair[0]).values()
        for terms in _uneven([terms for _, terms in steps])
    ]
    if worst := max(uneven, key=_spread, default=None):
        counts = [*map(_count, worst)]
        yield Check(KIND, "failed")
        yield Finding(
            KIND,
            "warning",
            worst[0].line,
            f"Each batch takes a mean over its own tokens. In one step the batches have from {min(counts)} "
            f"to {max(counts)}, so one token weighs {_spread(worst):.3g} times as much as another.",
            "Sum the loss, divide it by the step's count of tokens over all ranks and micro-batches, and "
            "multiply it by the world size. In a Trainer, set `average_tokens_across_devices=True`, and "
            "divide a summed loss of your own by `num_items_in_batch`.",
        )
    elif any(terms[0].function for _, terms in groups):
        yield from passed(KIND)
    else:
        yield from not_checked("the loss is written by hand", KIND)


def _uneven(steps: Sequence[Sequence[Term]]) -> list[Sequence[Term]]:
    """Without a mask, one such step may only hold the short last batch of an epoch."""
    found = [terms for terms in steps if differ(map(_count, terms)) and _spread(terms) >= _MOST_SPREAD]
    if len(found) > len(steps) / 2:
        return found
    return [terms for terms in found if differ(_count(term) / term.size for term in terms)]


def _count(term: Term) -> int:
    """A sum that is written by hand tells its tokens only by what it is divided by."""
    return term.counted if term.function else round(term.divisor)


def _spread(terms: Sequence[Term]) -> float:
    weights = [term.weight / (term.counted if term.is_mean else 1) for term in terms]
    return max(weights) / min(weights)
