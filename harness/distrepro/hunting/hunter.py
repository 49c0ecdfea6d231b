"""Runs hunts in an existing environment, or in one that is built for a release or a commit."""

import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distrepro.cases.model import CaseFile
from distrepro.environments.builder import Environments, NotBuilt, Recipe
from distrepro.environments.repeating import pins_for, repeated, shell_line, target_words
from distrepro.environments.targets import Target
from distrepro.hunting.catalog import HuntFile
from distrepro.hunting.example import RANKS, Option, Options
from distrepro.hunting.report import HuntReport, options_text
from distrepro.hunting.runner import CannotRun, ExampleRunner, NotInstalled
from distrepro.hunting.search import Budget, Findings, Search
from distrepro.hunting.space import Space
from distrepro.hunting.triage import Triage
from distrepro.installation.inspection import Built, Facts
from distrepro.ranks.capacity import default_hunt_width, reserve_open_files
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.text import count

_PROGRESS_EVERY = 10.0  # seconds

# From a hunt's name and its options, the values at which some of them are held.
Hold = Callable[[str, Mapping[str, Option]], Options]


@dataclass(frozen=True)
class HuntSettings:
    seed: int
    budget: Budget
    cases: Sequence[CaseFile]
    width: int | None = None
    guards_fixes: bool = False
    example: Mapping[str, Any] | None = None  # to run in place of a search
    hold: Hold | None = None
    ignored: Collection[str] = ()  # the ids of known bugs that the user accepts


def new_seed() -> int:
    return secrets.randbelow(10**6)


class Hunter:
    """`reports` is right at every moment. `on_change` is called whenever its candidates have changed."""

    def __init__(
        self,
        settings: HuntSettings,
        note: Callable[[str], None],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.reports: list[HuntReport] = []
        self._settings, self._note, self._on_change = settings, note, on_change

    def in_existing(self, hunt: HuntFile, interpreter: Interpreter, words: Sequence[str]) -> None:
        """`words` name the environment on a command line."""
        report = self._new_report(hunt)
        try:
            self._hunt(report, interpreter, None, lambda facts: self._command(hunt, words))
        except (CannotRun, ZygoteLost) as error:
            report.obstacle, report.is_installed = str(error), not isinstance(error, NotInstalled)

    def on_target(
        self, hunt: HuntFile, target: Target, environments: Environments, chosen: Sequence[str]
    ) -> None:
        """`chosen` are the user's requirements, to go beside the target."""
        report = self._new_report(hunt, target.version)
        recipe = Recipe(hunt.framework or "", tuple(sorted(hunt.requires)), tuple(chosen), cpu_only=True)

        def command(facts: Facts) -> str:
            others = {name: version for name, version in facts.versions.items() if name != hunt.package}
            pins = repeated("--with", pins_for(others, chosen, hunt.requires))
            return self._command(hunt, [*target_words(target), *pins], environments.extra_indexes)

        try:
            for environment in environments.each_to_try(target, recipe):
                try:
                    self._hunt(report, environment.interpreter, environment.built, command)
                    return
                except (CannotRun, ZygoteLost) as error:
                    report.obstacle = report.obstacle or str(error)
                    if report.findings.examples:
                        return
        except NotBuilt as error:
            report.obstacle = error.summary

    def candidates_as_json(self) -> list[dict[str, Any]]:
        return [candidate for report in self.reports for candidate in report.candidates_as_json()]

    def _new_report(self, hunt: HuntFile, version: str = "") -> HuntReport:
        seed, ignored, hold = self._settings.seed, self._settings.ignored, self._settings.hold
        self.reports.append(HuntReport(hunt, seed, version, ignored=ignored, is_for_configuration=bool(hold)))
        return self.reports[-1]

    def _cases_of(self, hunt: HuntFile) -> list[CaseFile]:
        return [case for case in self._settings.cases if case.package in (hunt.package, *hunt.requires)]

    def _command(self, hunt: HuntFile, environment: Sequence[str], indexes: Sequence[str] = ()) -> str:
        own = repeated("--cases", [case.path for case in self._cases_of(hunt) if not case.is_bundled])
        guard = ["--guard-fixes"] if self._settings.guards_fixes else []
        return shell_line(["distrepro", "hunt", hunt.name, *environment, *own, *guard], indexes)

    def _hunt(
        self,
        report: HuntReport,
        interpreter: Interpreter,
        built: Built | None,
        command: Callable[[Facts], str],
    ) -> None:
        settings, hunt, began = self._settings, report.hunt, time.monotonic()
        if settings.guards_fixes and not any(case.fix for case in self._cases_of(hunt)):
            raise NotInstalled("no case of its package has a fix to guard")
        with ExampleRunner(hunt, self._note) as runner:
            runner.load(interpreter, built)
            report.version, report.obstacle = runner.facts.version or "", ""
            report.shell_line = command(runner.facts)
            report.space = Space(
                runner.space, settings.hold(hunt.name, runner.space) if settings.hold else {}
            )
            triage = Triage(report.space, runner.run, self._cases_of(hunt), settings.guards_fixes, hunt.leads)
            progress = _Progress(report, self._note, self._on_change)
            search = Search(triage, runner.cancel, progress.see, report.is_for_configuration)
            report.findings = search.findings
            sizes = report.space.values_of(RANKS) if RANKS in runner.space else [DEFAULT_RANKS]
            width = (settings.width or default_hunt_width()) if runner.runs_side_by_side else 1
            width = reserve_open_files(max(int(str(size)) for size in sizes), width)
            if settings.example is not None:
                search.run_one(report.space.checked(settings.example))
            else:
                self._note(f"{report.title}: hunting with seed {settings.seed}")
                budget = settings.budget.after(time.monotonic() - began)
                search.run(f"{settings.seed}/{hunt.name}", budget, width)


class _Progress:
    def __init__(
        self, report: HuntReport, note: Callable[[str], None], on_change: Callable[[], None]
    ) -> None:
        self._report, self._note, self._on_change = report, note, on_change
        self._said_at = time.monotonic()
        self._failures: set[str] = set()

    def see(self, findings: Findings) -> None:
        name = self._report.hunt.name
        failures = [
            (each, not candidate.known) for candidate in findings.candidates for each in candidate.failures
        ]
        lines = {f"{name}: {each.kind}: {options_text(each.options)}": is_new for each, is_new in failures}
        if lines.keys() != self._failures:
            self._on_change()
            for line in (line for line, is_new in lines.items() if is_new and line not in self._failures):
                self._note(line)
            self._failures = set(lines)
        if time.monotonic() - self._said_at >= _PROGRESS_EVERY:
            self._said_at = time.monotonic()
            new = sum(not candidate.known for candidate in findings.candidates)
            found = f"{count(findings.examples, 'example')}, {count(new, 'new candidate')}"
            self._note(f"{name}: {found} after {findings.seconds:.0f} s")
