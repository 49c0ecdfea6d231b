"""Runs subjects over many releases: on every one, or only on enough to find the boundaries."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from distrepro.environments.builder import Target
from distrepro.errors import UserError
from distrepro.matrix.jobs import Subject, jobs_for
from distrepro.matrix.scheduler import Trials
from distrepro.results.model import Result

WIDEST_GAP = 8  # a bug may come and go between two releases that agree, so those are never far apart


def parse_shard(text: str) -> slice:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}")
    return slice(int(found[1]) - 1, None, int(found[2]))


def run_all(
    trials: Trials, targets: Sequence[Target], subjects: Sequence[Subject], chosen: Sequence[str]
) -> list[Result]:
    return trials.run([job for target in targets for job in jobs_for(target, subjects, chosen)])


def search(
    trials: Trials, targets: Sequence[Target], subjects: Sequence[Subject], chosen: Sequence[str]
) -> list[Result]:
    """A result for each subject and release, marked `inferred` where it was not run."""
    known: dict[str, dict[int, Result]] = {subject.id: {} for subject in subjects}
    for place, target in enumerate(targets):
        for job in jobs_for(target, subjects, chosen):
            for name, result in trials.saved(job).items():
                known[name][place] = result
    while True:
        wanted: dict[int, list[Subject]] = {}
        for subject in subjects:
            verdicts = {place: result.verdict for place, result in known[subject.id].items()}
            for place in next_places(verdicts, len(targets)):
                wanted.setdefault(place, []).append(subject)
        if not wanted:
            break
        jobs = [(at, job) for at in sorted(wanted) for job in jobs_for(targets[at], wanted[at], chosen)]
        places = [place for place, job in jobs for _ in job.subjects]
        for place, result in zip(places, trials.run([job for _, job in jobs]), strict=True):
            known[result.case][place] = result
    return [
        known[subject.id].get(place) or _inferred(trials, subject, target, chosen, known[subject.id], place)
        for place, target in enumerate(targets)
        for subject in subjects
    ]


def next_places(verdicts: Mapping[int, str], count: int) -> list[int]:
    """Which of `count` releases to run next; none once each gap lies between two equal, decided verdicts."""
    if samples := [
        place for place in sorted({*range(0, count, WIDEST_GAP), count - 1}) if place not in verdicts
    ]:
        return samples
    return [
        (low + high) // 2
        for low, high in itertools.pairwise(sorted(verdicts))
        if high - low > 1 and (verdicts[low] != verdicts[high] or verdicts[low] == "inconclusive")
    ]


def _inferred(
    trials: Trials,
    subject: Subject,
    target: Target,
    chosen: Sequence[str],
    known: Mapping[int, Result],
    place: int,
) -> Result:
    before, after = known[max(p for p in known if p < place)], known[min(p for p in known if p > place)]
    return Result(
        case=subject.id,
        package=target.package,
        version=target.version,
        world_size=before.world_size,
        verdict=before.verdict,
        fix="none",
        detail=f"not run: {before.version} and {after.version} are both {before.verdict}",
        inferred=True,
        date=max(before.date, after.date),
        digest=subject.digest,
        command=jobs_for(target, [subject], chosen)[0].command(subject, trials.options),
    )
