"""Are the samples that one rank holds out kept from the other ranks' training?"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from distrepro.text import count
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.batches import training_forwards
from distrepro.vetting.recording import Experiments, Recording

KIND = "split-leak"
_FEWEST_LEAKED = 6  # fewer may be samples that the data really holds twice
_DOUBTFUL, _CERTAIN = 2, 4  # standard deviations


class Samples(NamedTuple):
    """One rank's."""

    trained: set[int]
    held_out: set[int]
    for_training: set[int]  # also those that it leaves to other ranks


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    evidence = [[seen(run, rank) for rank in run.ranks] for seen in (_by_datasets, _by_inputs)]
    usable = [
        ranks
        for ranks in evidence
        if any(own.trained for own in ranks) and any(own.held_out for own in ranks)
    ]
    if not usable:
        yield from not_checked("the script did not get to both training and evaluating", KIND)
        return
    within = 0  # what the datasets show also counts against the inputs, of which only a few are seen
    for ranks in usable:
        trained = set().union(*(own.trained for own in ranks))
        within += sum(len(own.held_out & own.for_training) for own in ranks)
        across = sum(len((own.held_out & trained) - own.for_training) for own in ranks)
        excess = _excess(across, within, len(ranks)) if across >= _FEWEST_LEAKED else 0
        if _DOUBTFUL < excess <= _CERTAIN:
            yield from not_checked("the data has repeats, and too few held-out samples to tell a leak", KIND)
        elif excess > _CERTAIN:
            yield Finding(
                KIND,
                "mistake",
                _evaluation_line(run),
                f"Of {count(sum(len(own.held_out) for own in ranks), 'held-out sample')} that were seen, "
                f"another rank trains on {across:,}, and the rank that holds them out on {within or 'none'}.",
                "Split the data in the same way on every rank: give the split a generator or a seed that "
                "does not depend on the rank.",
            )
            return
    yield from passed(KIND)


def _excess(across: int, within: int, ranks: int) -> float:
    """A sample that the data holds twice is as likely to be in a rank's own training as in another's."""
    expected = (across + within) / ranks
    return (expected - within) / math.sqrt(expected * (1 - 1 / ranks)) if within else math.inf


def _evaluation_line(run: Recording) -> str:
    lines = [each.start.line for own in run.passes for each in own if not each.trains and each.forwards]
    lines += [each.line for rank in run.ranks for each in run.of(notes.Forward, rank) if not each.trains]
    return lines[0]


def _by_datasets(run: Recording, rank: int) -> Samples:
    training, others = (
        [each for each in run.passes[rank] if each.forwards and each.trains == trains]
        for trains in (True, False)
    )
    # Samplers may split one dataset, and then only what a rank reads of it is for training.
    shared = {each.start.dataset for each in others}
    whole = (each.dataset.rows for each in training if each.dataset and each.start.dataset not in shared)
    trained, held_out = ({row for each in passes for row in each.rows} for passes in (training, others))
    return Samples(trained, held_out, trained.union(*whole))


def _by_inputs(run: Recording, rank: int) -> Samples:
    trained = {row for each in training_forwards(run, rank) for row in each.rows}
    passes = run.passes[rank]
    held_out = {
        row
        for each in run.of(notes.Forward, rank)
        if not each.trains and (each.during is None or not passes[each.during].trains)
        for row in each.rows
    }
    return Samples(trained, held_out, trained)
