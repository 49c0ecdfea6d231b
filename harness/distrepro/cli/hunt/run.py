"""What the jobs of `distrepro hunt` share: where hunts run, how long, and what becomes of their reports."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrepro.audit.ignoring import ignored_for
from distrepro.cli import options
from distrepro.cli.status import ExitStatus, note
from distrepro.environments import subprocesses
from distrepro.environments.builder import Environments
from distrepro.environments.requirements import checked_additions
from distrepro.errors import UserError, suggestion
from distrepro.hunting import catalog
from distrepro.hunting.case_start import write_case_start
from distrepro.hunting.catalog import HuntFile
from distrepro.hunting.hunter import Hold, Hunter, HuntSettings, new_seed
from distrepro.hunting.report import HuntReport
from distrepro.hunting.search import Budget
from distrepro.matrix.releases import targets_of
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import checked_seconds
from distrepro.results import storage
from distrepro.text import count

DEFAULT_SECONDS = 60.0


@dataclass
class Run:
    """Its arguments are the command's options."""

    python: str | None
    versions: Sequence[str]
    location: str | None
    additions: Sequence[str]
    seconds: float | None
    examples: int | None
    seed: int | None
    width: int | None
    guard_fixes: bool
    ignore: Sequence[str]
    case_folders: Sequence[Path]
    json_path: Path | None
    case_folder: Path | None
    reports: Sequence[HuntReport] = ()
    _has_malformed_case: bool = False

    def hunt(
        self,
        hunts: Sequence[HuntFile],
        show: Callable[[Sequence[HuntReport]], None],
        example: Mapping[str, Any] | None = None,
        hold: Hold | None = None,
        usual_limit: float = math.inf,
        anchor: Path = Path("pyproject.toml"),
    ) -> None:
        """What was found is shown and saved after an interruption too. `anchor` is a file of the project."""

        def save() -> None:
            if self.json_path:
                storage.save(self.json_path, [], candidates=hunter.candidates_as_json())

        def conclude() -> None:
            show(self.reports)
            self._write_cases()
            save()

        cases = options.open_catalog(self.case_folders)
        settings = HuntSettings(
            seed=new_seed() if self.seed is None else self.seed,
            budget=self._budget(usual_limit),
            cases=list(cases.cases.values()),
            width=self.width,
            guards_fixes=self.guard_fixes,
            example=example,
            hold=hold,
            ignored=ignored_for(anchor, self.ignore, cases.cases),
        )
        hunter = Hunter(settings, note, save)
        self.reports, self._has_malformed_case = hunter.reports, bool(cases.refused)
        try:
            self._start(hunter, hunts)
        except KeyboardInterrupt:
            subprocesses.end_running()
            conclude()
            raise
        conclude()

    def _budget(self, usual_limit: float) -> Budget:
        if self.examples:
            return Budget(examples=self.examples)
        if self.seconds is None:
            return Budget(DEFAULT_SECONDS, in_all=usual_limit)
        return Budget(checked_seconds(self.seconds, "--seconds"))

    def _start(self, hunter: Hunter, hunts: Sequence[HuntFile]) -> None:
        at_most_one({"--python": self.python, "--versions": self.versions or None, "--git": self.location})
        if self.versions or self.location is not None:
            self._on_targets(hunter, hunts)
        elif self.additions:
            raise UserError(
                "--with needs --versions or --git: it installs nothing into an existing environment"
            )
        else:
            interpreter = Interpreter.checked(self.python) if self.python else Interpreter(sys.executable)
            for hunt in hunts:
                hunter.in_existing(hunt, interpreter, ["--python", self.python] if self.python else [])

    def _on_targets(self, hunter: Hunter, hunts: Sequence[HuntFile]) -> None:
        packages = {hunt.package for hunt in hunts}
        if len(packages) > 1:
            choices = " or ".join(f"`hunt {hunt.name}`" for hunt in hunts[:2])
            raise UserError(f"--versions and --git are of one package, so name the hunt, such as {choices}")
        for package in packages:
            environments, chosen = Environments(note=note), checked_additions(self.additions, package)
            for target in targets_of(environments, package, self.versions, self.location):
                for hunt in hunts:
                    hunter.on_target(hunt, target, environments, chosen)

    def _write_cases(self) -> None:
        folder = self.case_folder
        for report in self.reports:
            for candidate in report.candidates:
                if folder and not candidate.cases:
                    path = write_case_start(report, candidate, folder)
                    note(f"wrote {path}" if path else f"a case in {folder} has this candidate already")

    def status(self, required: Sequence[str]) -> ExitStatus:
        """A hunt whose package is missing counts only if it is `required`."""
        if any(report.faults for report in self.reports):
            return ExitStatus.FINDING
        asked = [report for report in self.reports if report.hunt.name in required or report.is_installed]
        if not asked:
            note("error: no hunt could run. If their packages are in another environment, give --python.")
        if undecided := [report.title for report in asked if not report.decided]:
            note(f"error: nothing could be decided for {', '.join(undecided)}")
        if doubtful := sum(report.doubtful_examples for report in self.reports):
            note(f"error: try again what is shown: {count(doubtful, 'example')} failed once or did not end")
        is_clear = asked and not (undecided or doubtful or self._has_malformed_case)
        return ExitStatus.CLEAR if is_clear else ExitStatus.UNDECIDED


def at_most_one(given: Mapping[str, object]) -> None:
    if len(used := [name for name, value in given.items() if value is not None]) > 1:
        raise UserError(f"give either {used[0]} or {used[1]}")


def chosen_hunts(names: Sequence[str]) -> list[HuntFile]:
    """With no names, all of them."""
    known = catalog.load_hunts()
    if unknown := [name for name in names if name not in known]:
        hint = suggestion(unknown[0], known)
        raise UserError(f"unknown hunt {unknown[0][:100]!r}.{hint} The hunts are {', '.join(known)}.")
    return [known[name] for name in dict.fromkeys(names or known)]
