"""What is to be run on what."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from distrepro.cases.model import CaseFile
from distrepro.cases.script import Script
from distrepro.environments.builder import Recipe
from distrepro.environments.repeating import pins_of, repeated, shell_line, target_words
from distrepro.environments.requirements import framework_of, short_lists
from distrepro.environments.targets import Target
from distrepro.grouping import grouped
from distrepro.ranks.options import RankOptions
from distrepro.results.model import Result

Subject = CaseFile | Script


@dataclass(frozen=True)
class Job:
    """The subjects that share one environment."""

    target: Target
    recipe: Recipe
    subjects: tuple[Subject, ...]
    indexes: tuple[str, ...] = ()  # beside the user's own

    def without(self, ids: Container[str]) -> "Job":
        return replace(self, subjects=tuple(subject for subject in self.subjects if subject.id not in ids))

    def command(self, subject: Subject, options: RankOptions, result: Result) -> str:
        """A shell line that runs `subject` again, on the backend and with the frameworks of its `result`."""
        words = ["distrepro", "matrix", self.target.package, *target_words(self.target)]
        if isinstance(subject, Script):
            words += ["--script", str(subject.path), "--symptom", subject.symptom]
        else:
            words += ["--case", subject.id]
            words += [] if subject.is_bundled else ["--cases", str(subject.path)]
        words += repeated("--with", pins_of(result, self.recipe.required))
        backend = result.environment.get("backend", options.backend)
        words += replace(options, backend=backend).words("distrepro")
        return shell_line([*words, "--rerun"], self.indexes)


@dataclass(frozen=True)
class Selection:
    """What the user asked to run on each version of a package."""

    package: str
    subjects: Sequence[Subject]
    chosen: Sequence[str]  # requirements that go beside it

    def jobs(self, target: Target, only: Sequence[Subject] = ()) -> list[Job]:
        return jobs_for((target, subject, self.chosen) for subject in only or self.subjects)


def jobs_for(runs: Iterable[tuple[Target, Subject, Sequence[str]]], indexes: Sequence[str] = ()) -> list[Job]:
    """Each run is a target, a subject, and the requirements that the user chose to go beside them."""
    groups = grouped(runs, lambda run: (run[0], _recipe(*run)))
    return [Job(*key, tuple(run[1] for run in group), tuple(indexes)) for key, group in groups.items()]


def _recipe(target: Target, subject: Subject, chosen: Sequence[str]) -> Recipe:
    """It never depends on what else was asked for, so the subject's saved result stays valid."""
    if isinstance(subject, Script):
        # Our short lists hold only what our cases use.
        is_shortened = bool(short_lists(target.package))
        return Recipe(framework_of(target.package), (), tuple(chosen), as_declared=is_shortened)
    return Recipe(subject.case.framework, tuple(sorted(subject.case.installs)), tuple(chosen))
