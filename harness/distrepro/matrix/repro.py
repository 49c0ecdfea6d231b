"""Shows each bug from both sides: on its last affected release, and on the next one."""

import shlex
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest

from distrepro.cases.model import CaseFile
from distrepro.environments.builder import Target
from distrepro.matrix.jobs import Job, jobs_for
from distrepro.results import ranges
from distrepro.results.model import Result


def both_sides(case: CaseFile, recorded: Iterable[Result]) -> list[Result]:
    """The recorded runs to repeat. Releases on which the case could not be decided are passed over."""
    releases = ranges.releases_of(recorded, case.package, case.id)
    decided = [release for release in releases if release.affected or release.clear]
    affected = [place for place, release in enumerate(decided) if release.affected]
    return [release.results[0] for release in decided[affected[-1] :][:2]] if affected else []


def jobs_repeating(runs: Iterable[tuple[CaseFile, Result]]) -> list[Job]:
    """The frameworks take turns, so that JAX's environments are built while torch is."""
    jobs = jobs_for(
        (Target(case.package, result.version or ""), case, shlex.split(result.environment.get("with", "")))
        for case, result in runs
    )
    by_framework = [[job for job in jobs if job.recipe.framework == name] for name in ("torch", "jax")]
    return [job for job in chain.from_iterable(zip_longest(*by_framework)) if job]


def surprises(results: Iterable[Result], expected: Sequence[tuple[CaseFile, Result]]) -> list[str]:
    """A line for each result that is not as recorded, or where a case's fix was not seen to hold."""
    before = {(result.case, result.version): (case, result) for case, result in expected}
    lines = []
    for result in results:
        case, recorded = before[result.case, result.version]
        place = f"{result.case} on {result.package} {result.version}"
        if result.verdict != recorded.verdict:
            lines.append(f"{place} is {result.verdict}, and was recorded as {recorded.verdict}")
        elif result.fix == "broken":
            lines.append(f"{place}: the fix is broken")
        elif case.fix and result.verdict == "affected" and result.fix == "none":
            lines.append(f"{place}: the fix could not be run. {result.fix_detail}")
    return lines
