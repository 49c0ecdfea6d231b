"""The experiment that shows which outputs count: spoil some, and see whether rank 0 prints another number."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrepro.grouping import grouped
from distrepro.vetting import notes
from distrepro.vetting.judges.common import why_not
from distrepro.vetting.judges.printed import Difference, difference
from distrepro.vetting.plan import Plan
from distrepro.vetting.recording import Experiments, Pass, Recording

Spoiled = list[list[int]]  # as in a `Plan`


class NoAnswer(Exception):
    """An experiment could not be made, for the reason that this gives."""


def effect(clean: Recording, again: Experiments, spoiled: Spoiled, what: str) -> Difference | None:
    """Predictions are made right, and then wrong, since either may leave an accuracy as it was.

    Where runs differ, both are made again in turn, since that may be noise or the machine's drift.
    """
    first = next(each for each in clean.passes[0] if each.forwards and not each.trains)

    def output(plan: Plan, purpose: str, anew: bool = False) -> str:
        found = again(replace(plan, reads_data=False), purpose, anew)
        if not found.ran_through:
            raise NoAnswer(f"with spoilt outputs {why_not(found)}")
        if found.of(notes.Weights)[:2] != clean.of(notes.Weights)[:2] and clean.steps_before(first) > 1:
            raise NoAnswer("two runs of the script differ by themselves")
        return found.output

    purpose = f"running it with {what} spoilt"
    for makes_right in (True, False):
        plan = replace(clean.plan, spoiled=spoiled, makes_right=makes_right)
        if difference([clean.output], [spoilt := output(plan, purpose)]):
            second = output(clean.plan, "running it again, to see what varies by itself", anew=True)
            spoilts = [spoilt, output(plan, purpose, anew=True)]
            if found := difference([clean.output, second], spoilts):
                return found
    return None


def all_outputs(passes: Sequence[Sequence[Pass]], ranks: Sequence[int]) -> Spoiled:
    own = ((rank, parts[rank]) for parts in passes for rank in ranks)
    return [[rank, forward.number, batch] for rank, each in own for batch, forward in _of_batches(each)]


def copies_and_originals(passes: Sequence[Sequence[Pass]]) -> tuple[Spoiled, Spoiled]:
    copies: Spoiled = []
    originals: Spoiled = []
    for parts in passes:
        places = sorted(
            (batch, rank, row, index)
            for rank, own in enumerate(parts)
            for batch, indices in enumerate(own.indices or ())
            for row, index in enumerate(indices)
        )
        forwards = [grouped(_of_batches(own), lambda pair: pair[0]) for own in parts]
        for same in grouped(places, lambda place: place[3]).values():
            for at, (batch, rank, row, _) in enumerate(same if len(same) > 1 else ()):
                (copies if at else originals).extend(
                    [rank, forward.number, batch, row] for _, forward in forwards[rank].get(batch, ())
                )
    if not copies:
        raise NoAnswer("the copies did not reach the model")
    return copies, originals


def _of_batches(own: Pass) -> Iterator[tuple[int, notes.Forward]]:
    """Forward passes that follow the last batch's, such as to draw a sample, are left out."""
    each = max(len(own.forwards) // len(own.batches), 1)
    return ((at // each, forward) for at, forward in enumerate(own.forwards[: each * len(own.batches)]))
