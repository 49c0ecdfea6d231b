"""What is to be run on what."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from distrepro.cases.model import CaseFile
from distrepro.cases.runner import RunOptions
from distrepro.cases.script import Script
from distrepro.environments.builder import Recipe, Target
from distrepro.environments.requirements import framework_of, short_lists
from distrepro.grouping import grouped
from distrepro.matrix.pins import pins_of
from distrepro.results.model import Result
from distrepro.text import redacted

Subject = CaseFile | Script


@dataclass(frozen=True)
class Job:
    """The subjects that share one environment."""

    target: Target
    recipe: Recipe
    subjects: tuple[Subject, ...]
    indexes: tuple[str, ...] = ()  # beside the user's own

    def command(self, subject: Subject, options: RunOptions, result: Result) -> str:
        """A shell line that runs `subject` again, on the backend and with the frameworks of its `result`."""
        words = ["distrepro", "matrix", self.target.package, *target_words(self.target)]
        if isinstance(subject, Script):
            words += ["--script", str(subject.path), "--symptom", subject.symptom]
        else:
            words += ["--case", subject.id]
            words += [] if subject.is_bundled else ["--cases", str(subject.path)]
        for requirement in pins_of(result, self.recipe.required):
            words += ["--with", requirement]
        usual = RunOptions()
        for option, value, default in (
            ("--nproc", options.world_size, usual.world_size),
            ("--backend", result.environment.get("backend", options.backend), usual.backend),
            ("--timeout", options.timeout, usual.timeout),
            ("--repeat", options.repeat, usual.repeat),
        ):
            words += [option, str(value)] if value != default else []
        return shell_line([*words, "--rerun"], self.indexes)


def target_words(target: Target) -> list[str]:
    if commit := target.commit:
        return ["--git", f"{commit.repository.shown}@{commit.hash}"]
    return ["--versions", target.version]


def shell_line(words: Sequence[str], indexes: Sequence[str]) -> str:
    """`indexes` are those that the command needs beside the user's own."""
    setting = f"PIP_EXTRA_INDEX_URL={shlex.quote(' '.join(map(redacted, indexes)))} " if indexes else ""
    return setting + shlex.join(words)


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
    return Recipe(subject.case.framework, tuple(sorted(subject.case.requires)), tuple(chosen))
