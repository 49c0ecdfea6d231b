"""Shows each bug from both sides: on its last affected release, and on the next one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from packaging.version import Version

from distrepro.cases.model import CaseFile
from distrepro.environments.repeating import pins_of
from distrepro.environments.requirements import TORCH_VERSION
from distrepro.environments.targets import Target
from distrepro.matrix.jobs import Job, jobs_for
from distrepro.ranks.options import RankOptions
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.setups import backend_of, dependency_versions, preferring

# It comes with the shared torch. An older one would be copied into every environment, and may not exist
# for this Python.
_UNPINNED = ("numpy",)
# They start before the rest, so that a first try shows four frameworks within minutes.
FIRST = ("accelerate-4359", "deepspeed-8298", "deepspeed-8312", "maxtext-4122", "torchtitan-4288")

Run = tuple[CaseFile, Result]  # a recorded run, to repeat


@dataclass
class ReproRuns:
    runs: list[Run] = field(default_factory=list)
    left_out: list[Run] = field(default_factory=list)  # they need a second torch or JAX
    unrecorded: list[CaseFile] = field(default_factory=list)  # no affected release is on record


def plan_runs(
    cases: Iterable[CaseFile], recorded: Iterable[Result], options: RankOptions, *, named: bool, every: bool
) -> ReproRuns:
    """Unless `every` run is wanted, a bundled case keeps to the shared torch, or the newest JAX.

    One that was `named` gets another release if it cannot be shown without.
    """
    plan, by_case = ReproRuns(), ranges.by_case(recorded)
    of_jax = [result for (package, _), own in by_case.items() if package == "jax" for result in own]
    newest_jax = max(filter(None, map(ranges.release_version, of_jax)), default=None)

    def is_usual(result: Result) -> bool:
        if result.package == "jax":
            return ranges.release_version(result) == newest_jax
        return _torch_of(result) in ("", TORCH_VERSION)

    for case in cases:
        own = by_case.get((case.package, case.id), [])
        sides = both_sides(own, options)
        usual = both_sides(filter(is_usual, own), options) if case.is_bundled else sides
        usual = usual or (sides if named else [])
        further = [(case, result) for result in sides if result not in usual]
        plan.runs += [(case, result) for result in usual]
        (plan.runs if every else plan.left_out).extend(further)
        if not sides:
            plan.unrecorded.append(case)
    return plan


def large_download(result: Result) -> tuple[str, str]:
    """The name and release of the framework for which a run would be left out."""
    return ("jax", result.version or "") if result.package == "jax" else ("torch", _torch_of(result))


def _torch_of(result: Result) -> str:
    """Its release; empty where the run had no torch."""
    version = result.version if result.package == "torch" else dependency_versions(result).get("torch")
    return (version or "").partition("+")[0]


def both_sides(own: Iterable[Result], options: RankOptions) -> list[Result]:
    """One case's runs to repeat. Those like `options`, on the shared torch, do if they show the bug."""
    wishes: list[Callable[[Result], bool]] = [
        lambda result: backend_of(result) == ("nccl" if options.backend == "nccl" else "gloo"),
        lambda result: result.world_size == options.world_size,
        lambda result: dependency_versions(result).get("torch", "").partition("+")[0] in ("", TORCH_VERSION),
    ]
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


def jobs_repeating(runs: Iterable[Run]) -> list[Job]:
    """The frameworks take turns, so that JAX's environments are built while torch is."""
    jobs = jobs_for(
        (
            Target(case.package, str(ranges.release_version(result))),
            case,
            pins_of(result, case.case.installs, _UNPINNED),
        )
        for case, result in runs
    )
    by_framework = [[job for job in jobs if job.recipe.framework == name] for name in ("torch", "jax")]
    return [job for job in chain.from_iterable(zip_longest(*by_framework)) if job]


def surprises(results: Iterable[Result], expected: Sequence[Run]) -> list[str]:
    """A line for each result that is not as recorded, or where a remedy was not seen to hold."""
    before = {place_of(result): (case, result) for case, result in expected}
    lines = []
    for result in results:
        case, recorded = before[place_of(result)]
        place = f"{result.case} on {result.package} {result.version}"
        if result.verdict != recorded.verdict:
            lines.append(f"{place} is {result.verdict}, and was recorded as {recorded.verdict}")
        elif result.fix == "broken":
            lines.append(f"{place}: the fix is broken")
        elif case.fix and result.verdict == "affected" and result.fix == "none":
            lines.append(f"{place}: the fix could not be run. {result.fix_detail}")
        elif case.runs_workaround and result.verdict == "affected" and result.workaround != "holds":
            lines.append(f"{place}: the workaround did not hold. {result.workaround_detail}")
    return lines


def place_of(result: Result) -> tuple[str, str, Version | None]:
    return result.case, result.package, ranges.release_version(result)
