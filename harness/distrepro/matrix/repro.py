"""Shows each bug from both sides: on its last affected release, and on the next one."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest

from distrepro.cases.model import CaseFile
from distrepro.cases.runner import RunOptions
from distrepro.environments.builder import Target
from distrepro.environments.requirements import TORCH_VERSION
from distrepro.matrix.jobs import Job, jobs_for
from distrepro.matrix.pins import pins_of
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.setups import backend_of, dependency_versions, preferring

# It comes with the shared torch. An older one would be copied into every environment, and may not exist
# for this Python.
_UNPINNED = ("numpy",)


def both_sides(case: CaseFile, recorded: Iterable[Result], options: RunOptions) -> list[Result]:
    """The recorded runs to repeat. Those like `options`, on the shared torch, do if they show the bug."""
    wishes: list[Callable[[Result], bool]] = [
        lambda result: backend_of(result) == ("nccl" if options.backend == "nccl" else "gloo"),
        lambda result: result.world_size == options.world_size,
        lambda result: dependency_versions(result).get("torch", "").partition("+")[0] in ("", TORCH_VERSION),
    ]
    own = [result for result in recorded if (result.package, result.case) == (case.package, case.id)]
    sides = []
    for release in _sides(preferring(own, wishes, _sides)):
        agreeing = [each for each in release.results if each.verdict == release.verdict and not each.inferred]
        usual = preferring(agreeing, [*wishes, lambda result: "with" not in result.environment])
        sides.append(max(usual, key=lambda result: result.date))
    return sides


def _sides(results: Sequence[Result]) -> list[ranges.Release]:
    """Releases on which the case could not be decided are passed over."""
    decided = [release for release in ranges.releases(results) if release.affected or release.clear]
    affected = [place for place, release in enumerate(decided) if release.affected]
    return decided[affected[-1] :][:2] if affected else []


def jobs_repeating(runs: Iterable[tuple[CaseFile, Result]]) -> list[Job]:
    """The frameworks take turns, so that JAX's environments are built while torch is."""
    jobs = jobs_for(
        (
            Target(case.package, str(ranges.release_version(result))),
            case,
            pins_of(result, case.case.requires, _UNPINNED),
        )
        for case, result in runs
    )
    by_framework = [[job for job in jobs if job.recipe.framework == name] for name in ("torch", "jax")]
    return [job for job in chain.from_iterable(zip_longest(*by_framework)) if job]


def surprises(results: Iterable[Result], expected: Sequence[tuple[CaseFile, Result]]) -> list[str]:
    """A line for each result that is not as recorded, or where a case's fix was not seen to hold."""
    before = {(result.case, ranges.release_version(result)): (case, result) for case, result in expected}
    lines = []
    for result in results:
        case, recorded = before[result.case, ranges.release_version(result)]
        place = f"{result.case} on {result.package} {result.version}"
        if result.verdict != recorded.verdict:
            lines.append(f"{place} is {result.verdict}, and was recorded as {recorded.verdict}")
        elif result.fix == "broken":
            lines.append(f"{place}: the fix is broken")
        elif case.fix and result.verdict == "affected" and result.fix == "none":
            lines.append(f"{place}: the fix could not be run. {result.fix_detail}")
    return lines
