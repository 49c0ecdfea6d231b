"""Runs hunts in an existing environment, or in one that is built for a release or a commit."""

import secrets
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrepro.cases import conclusions
from distrepro.cases.inspection import Built, Installation
from distrepro.cases.model import CaseFile
from distrepro.environments import subprocesses
from distrepro.environments.builder import Environments, Recipe, Target
from distrepro.environments.requirements import name_of, parse_requirement
from distrepro.errors import UserError
from distrepro.hunting.example import RANKS, Hunt, Option, Options
from distrepro.hunting.report import HuntReport, options_text
from distrepro.hunting.runner import BACKEND, CannotRun, ExampleRunner, NotInstalled
from distrepro.hunting.search import Budget, Findings, Search
from distrepro.hunting.space import Space
from distrepro.hunting.triage import Triage
from distrepro.matrix.capacity import default_hunt_width, reserve_open_files
from distrepro.matrix.jobs import shell_line, target_words
from distrepro.matrix.pins import pins_of
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.results.model import Result
from distrepro.text import count, redacted

_PROGRESS_EVERY = 10.0  # seconds

# From a hunt's options, the values at which some of them are held.
Hold = Callable[[Mapping[str, Option]], Options]


@dataclass(frozen=True)
class HuntSettings:
    seed: int
    budget: Budget
    cases: Sequence[CaseFile]
    width: int | None = None
    guards_fixes: bool = False
    example: Mapping[str, Any] | None = None  # to run in place of a search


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

    def in_existing(
        self, hunt: Hunt, interpreter: Interpreter, words: Sequence[str], hold: Hold | None
    ) -> None:
        """`words` name the environment on a command line."""
        report = self._new_report(hunt)
        try:
            self._hunt(report, interpreter, None, lambda facts: self._command(hunt, words), hold)
        except CannotRun as error:
            report.obstacle, report.is_installed = str(error), not isinstance(error, NotInstalled)

    def on_target(
        self, hunt: Hunt, target: Target, environments: Environments, chosen: Sequence[str], hold: Hold | None
    ) -> None:
        """`chosen` are the user's requirements, to go beside the target."""
        report = self._new_report(hunt, target.version)
        recipe = Recipe(hunt.framework or "", tuple(sorted(hunt.requires)), tuple(chosen), cpu_only=True)

        def command(facts: Installation) -> str:
            pins = [word for pin in _pins(hunt, facts, chosen) for word in ("--with", pin)]
            return self._command(hunt, [*target_words(target), *pins], environments.extra_indexes)

        for kind in ("usual", *environments.fallbacks(target)):
            try:
                environment = environments.build(target, recipe, kind)
            except UserError as error:
                report.obstacle = (
                    report.obstacle or f"cannot install {target}: {subprocesses.summary(str(error))}"
                )
                continue
            added = [name_of(parse_requirement(text)) for text in chosen]
            built = Built(environment.home, str(environments.cache.root), added)
            try:
                self._hunt(report, environment.interpreter, built, command, hold)
                return
            except CannotRun as error:
                report.obstacle = report.obstacle or str(error)
                if report.findings.examples:
                    return

    def candidates_as_json(self) -> list[dict[str, Any]]:
        return [candidate for report in self.reports for candidate in report.candidates_as_json()]

    def _new_report(self, hunt: Hunt, version: str = "") -> HuntReport:
        self.reports.append(HuntReport(hunt, self._settings.seed, version))
        return self.reports[-1]

    def _cases_of(self, hunt: Hunt) -> list[CaseFile]:
        return [case for case in self._settings.cases if case.package in (hunt.package, *hunt.requires)]

    def _command(self, hunt: Hunt, environment: Sequence[str], indexes: Sequence[str] = ()) -> str:
        own = [
            word
            for case in self._cases_of(hunt)
            if not case.is_bundled
            for word in ("--cases", str(case.path))
        ]
        guard = ["--guard-fixes"] * self._settings.guards_fixes
        return shell_line(["distrepro", "hunt", hunt.name, *environment, *own, *guard], indexes)

    def _hunt(
        self,
        report: HuntReport,
        interpreter: Interpreter,
        built: Built | None,
        command: Callable[[Installation], str],
        hold: Hold | None,
    ) -> None:
        settings, hunt, began = self._settings, report.hunt, time.monotonic()
        if settings.guards_fixes and not any(case.fix for case in self._cases_of(hunt)):
            raise NotInstalled("no case of its package has a fix to guard")
        with ExampleRunner(hunt, interpreter, built, self._note) as runner:
            report.version, report.obstacle = runner.installation.version or "", ""
            report.shell_line = command(runner.installation)
            report.space = Space(runner.space, hold(runner.space) if hold else {})
            triage = Triage(report.space, runner.run, self._cases_of(hunt), settings.guards_fixes)
            search = Search(triage, runner.cancel, _Progress(report, self._note, self._on_change).see)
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


def _pins(hunt: Hunt, facts: Installation, chosen: Sequence[str]) -> list[str]:
    result = conclusions.with_facts(Result.blank(hunt.name, hunt.package, DEFAULT_RANKS, ""), facts, BACKEND)
    result = replace(result, environment={**result.environment, "with": shlex.join(map(redacted, chosen))})
    return [pin for pin in pins_of(result, hunt.requires) if name_of(parse_requirement(pin)) != hunt.package]


class _Progress:
    def __init__(
        self, report: HuntReport, note: Callable[[str], None], on_change: Callable[[], None]
    ) -> None:
        self._report, self._note, self._on_change = report, note, on_change
        self._said_at = time.monotonic()
        self._failures: set[str] = set()

    def see(self, findings: Findings) -> None:
        name = self._report.hunt.name
        failures = [failure for candidate in findings.candidates for failure in candidate.failures]
        lines = [f"{name}: {each.kind}: {options_text(each.options)}" for each in failures]
        if set(lines) != self._failures:
            self._on_change()
            for line in (line for line in lines if line not in self._failures):
                self._note(line)
            self._failures = set(lines)
        if time.monotonic() - self._said_at >= _PROGRESS_EVERY:
            self._said_at = time.monotonic()
            found = f"{count(findings.examples, 'example')}, {count(len(findings.candidates), 'candidate')}"
            self._note(f"{name}: {found} after {findings.seconds:.0f} s")
