"""What several judges need."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from distrepro.vetting.recording import Experiments, Pass, Recording

LONG_RUN_SECONDS = 20.0  # for an experiment that may go on for as long as the real job


def on_one_rank(run: Recording, again: Experiments) -> Recording:
    """The judges share this run."""
    return again(replace(run.plan, ranks=1), "running it on one rank")


def differ(values: Iterable[object]) -> bool:
    first, *others = values
    return any(each != first for each in others)


def is_one_dataset(parts: Sequence[Pass]) -> bool:
    datasets = [each.dataset for each in parts if each.dataset and not each.dataset.is_stream]
    known = min((len(each.rows) for each in datasets), default=0)
    return bool(datasets) and not differ((each.size, each.rows[:known]) for each in datasets)


def is_near(value: float, expected: float, tolerance: float = 0.03) -> bool:
    return abs(value - expected) <= tolerance * abs(expected)


def why_not(run: Recording) -> str:
    """For an experiment that gave no answer."""
    if run.ending in ("slow", "silent"):
        return "it took too long"
    reasons = {"out of memory": "it ran out of memory", "crashed": "it failed", "stuck": "it got stuck"}
    return reasons.get(run.ending, "it showed nothing to compare with")
