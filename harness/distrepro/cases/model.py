"""What a case file declares."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

# What a step may ask for by parameter name, beside the case's variants.
STEP_ARGUMENTS = ("rank", "world_size", "rank_device", "shared_tmp_path", "component")


class NotOffered(Exception):
    """Raised by a control where the release lacks the feature that its variant needs."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """A case's facts. Every value is a literal, so that they are read without running the file."""

    id: str
    package: str
    title: str
    kind: Literal["silent", "crash", "hang"]
    when: str
    harm: str
    symptom: str
    link: str = ""
    requires: Sequence[str] = ()
    only_with: Sequence[str] = ()
    component: Sequence[str] = ()
    variants: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    world_sizes: Sequence[int] = (2, 3, 4)
    framework: Literal["torch", "jax"] = "torch"
    devices: int = 1
    timeout: float = 60
    repeat: int = 1
    check_races: bool = False
    workaround: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    found_by: str = ""
    features: Sequence[str] = ()
    signs: Sequence[str] = ()
    at_fault: str = ""
    intended: str = ""
    no_patch: str = ""

    @property
    def installs(self) -> tuple[str, ...]:
        """What an environment that is built for the case gets beside its package."""
        return (*self.requires, *self.only_with)

    def has_any(self, features: Collection[str]) -> bool:
        """With none to look for, or none declared, nothing says that it is out of place."""
        return not (features and self.features) or any(name in features for name in self.features)


@dataclass(frozen=True)
class CaseFile:
    """A case, and what its file says beside the declaration."""

    case: Case
    path: Path
    description: str
    imports: tuple[str, ...]  # modules that the file imports at its top
    fix: Literal["bundled", "own"] | None  # "own": the file defines `fix()`
    find_digest: Callable[[], str] = field(compare=False, repr=False)
    arguments: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)  # by step
    has_replacement: bool = False  # the bundled fix can stand in for the whole component
    runs_workaround: bool = False  # the file has a step that tries it
    is_bundled: bool = False
    twins: tuple[Case, ...] = ()  # the case, for each of its package's other names

    @cached_property
    def digest(self) -> str:
        """Changes with the code that the case and its fix can reach. Most commands never need it."""
        return self.find_digest()

    @property
    def id(self) -> str:
        return self.case.id

    @property
    def package(self) -> str:
        return self.case.package

    @property
    def fix_module(self) -> str:
        return f"distrepro_fixes.{self.id.replace('-', '_')}"

    @property
    def fix_line(self) -> str | None:
        """What a training script adds to get the bundled fix."""
        if self.fix != "bundled":
            return None
        return f'import distrepro_fixes; distrepro_fixes.apply("{self.id}")'

    @property
    def report_note(self) -> str:
        """Upstream's tracker was searched for each bundled case. Of a team's own, that is not known."""
        return "no report found" if self.is_bundled and not self.case.link else ""

    def on_each_package(self) -> list["CaseFile"]:
        return [replace(self, case=case, twins=()) for case in (self.case, *self.twins)]

    def variants(self) -> list[dict[str, Any]]:
        axes = self.case.variants
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def case_file(cases: Mapping[str, CaseFile], package: str, case_id: str) -> CaseFile | None:
    """A script may have the name of another package's case."""
    files = cases[case_id].on_each_package() if case_id in cases else []
    return next((file for file in files if file.package == package), None)


def is_intended(file: CaseFile | None) -> bool:
    return bool(file and file.case.intended)
