"""Chooses the releases to run: those that were asked for, or only enough to find the boundaries."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from packaging.version import Version

from distrepro.environments.builder import Environments
from distrepro.environments.sources.index import parse_specifier
from distrepro.environments.sources.repository import Repository, split_ref
from distrepro.environments.targets import Target
from distrepro.errors import UserError
from distrepro.matrix.jobs import Job, Selection, Subject
from distrepro.matrix.scheduler import Scheduler
from distrepro.ranks.options import RankOptions
from distrepro.results.model import Result

WIDEST_GAP = 8  # a bug may come and go between two releases that agree, so those are never far apart


def parse_shard(text: str) -> slice:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}")
    return slice(int(found[1]) - 1, None, int(found[2]))


def targets_of(
    environments: Environments, package: str, versions: Sequence[str], location: str | None
) -> list[Target]:
    """The commit at `location`, or else the releases that any of the specifiers selects."""
    if location is not None:
        url, ref = split_ref(location)
        (commit,) = Repository(url, environments.cache).commits(ref)
        return [Target(package, commit=commit)]
    specifiers = [parse_specifier(text) for text in versions or [""]]
    selected = [version for each in specifiers for version in environments.index.select(package, each)]
    return [Target(package, version) for version in sorted(set(selected), key=Version)]


def search(scheduler: Scheduler, targets: Sequence[Target], selection: Selection) -> list[Result]:
    """A result for each subject and release, marked `inferred` where it was not run."""
    subjects = selection.subjects
    known: dict[str, dict[int, Result]] = {subject.id: {} for subject in subjects}
    for place, target in enumerate(targets):
        for job in selection.jobs(target):
            for name, result in scheduler.saved(job).items():
                known[name][place] = result
    while True:
        wanted: dict[int, list[Subject]] = {}
        for subject in subjects:
            verdicts = {place: result.verdict for place, result in known[subject.id].items()}
            for place in next_places(verdicts, len(targets)):
                wanted.setdefault(place, []).append(subject)
        if not wanted:
            break
        jobs = [(at, job) for at in sorted(wanted) for job in selection.jobs(targets[at], wanted[at])]
        places = [place for place, job in jobs for _ in job.subjects]
        for place, result in zip(places, scheduler.run([job for _, job in jobs]), strict=True):
            known[result.case][place] = result
    for subject in subjects:
        for low, high in itertools.pairwise(sorted(found := known[subject.id])):
            for place in range(low + 1, high):
                (job,) = selection.jobs(targets[place], [subject])
                found[place] = _inferred(job, found[low], found[high], scheduler.options)
    return [known[subject.id][place] for place in range(len(targets)) for subject in subjects]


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


def _inferred(job: Job, before: Result, after: Result, options: RankOptions) -> Result:
    (subject,) = job.subjects
    blank = Result.blank(subject.id, job.target.package, before.world_size, subject.digest)
    detail = f"not run: {before.version} and {after.version} are both {before.verdict}"
    guess = replace(blank, version=job.target.version, verdict=before.verdict, detail=detail, inferred=True)
    asked = {name: before.environment[name] for name in ("backend", "with") if name in before.environment}
    guess = replace(guess, date=max(before.date, after.date), environment=asked)
    return replace(guess, command=job.command(subject, options, guess))
