"""What is to be run on what."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from distrepro.cases.catalog import BUNDLED
from distrepro.cases.model import CaseFile
from distrepro.cases.runner import RunOptions
from distrepro.environments import requirements as needs
from distrepro.environments.builder import Recipe, Target
from distrepro.environments.subprocesses import redacted


@dataclass(frozen=True)
class Script:
    """A bug report's torchrun script, in the place of a case."""

    path: Path
    symptom: str
    digest: str

    @property
    def id(self) -> str:
        return self.path.stem


Subject = CaseFile | Script


@dataclass(frozen=True)
class Job:
    """The subjects that share one environment."""

    target: Target
    recipe: Recipe
    subjects: tuple[Subject, ...]
    indexes: tuple[str, ...] = ()  # beside the user's own

    def command(self, subject: Subject, options: RunOptions) -> str:
        """A shell line that runs `subject` again."""
        words = ["distrepro", "matrix", self.target.package]
        if commit := self.target.commit:
            words += ["--git", f"{commit.repository.shown}@{commit.hash}"]
        else:
            words += ["--versions", self.target.version]
        if isinstance(subject, Script):
            words += ["--script", str(subject.path), "--symptom", subject.symptom]
        else:
            words += ["--case", subject.id]
            words += [] if is_bundled(subject) else ["--cases", str(subject.path)]
        for requirement in self.recipe.chosen:
            words += ["--with", redacted(requirement)]
        usual = RunOptions()
        for option, value, default in (
            ("--nproc", options.world_size, usual.world_size),
            ("--backend", options.backend, usual.backend),
            ("--timeout", options.timeout, usual.timeout),
            ("--repeat", options.repeat, usual.repeat),
        ):
            words += [option, str(value)] if value != default else []
        indexes = shlex.quote(" ".join(map(redacted, self.indexes)))
        return (f"PIP_EXTRA_INDEX_URL={indexes} " if self.indexes else "") + shlex.join([*words, "--rerun"])


def jobs_for(
    target: Target, subjects: Iterable[Subject], chosen: Sequence[str] = (), indexes: Sequence[str] = ()
) -> list[Job]:
    """A subject's environment never depends on what else was asked for, so its saved result stays valid."""
    groups: dict[Recipe, list[Subject]] = {}
    for subject in subjects:
        if isinstance(subject, Script):
            recipe = Recipe(needs.framework_of(target.package), (), tuple(chosen))
        else:
            recipe = Recipe(subject.case.framework, tuple(sorted(subject.case.requires)), tuple(chosen))
        groups.setdefault(recipe, []).append(subject)
    return [Job(target, recipe, tuple(group), tuple(indexes)) for recipe, group in groups.items()]


def is_bundled(case: CaseFile) -> bool:
    return case.path.resolve().parent == BUNDLED
