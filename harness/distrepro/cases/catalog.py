"""The cases that a command can choose from: the bundled ones, and a team's own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from distrepro.cases.model import CaseFile, case_file
from distrepro.cases.reading import BUNDLED, MalformedCase, read_case
from distrepro.cases.recognise import is_case_file
from distrepro.errors import UserError, suggestion


@dataclass
class Catalog:
    cases: dict[str, CaseFile] = field(default_factory=dict)
    refused: list[UserError] = field(default_factory=list)  # malformed files; they hide no other case

    def add(self, path: Path) -> CaseFile:
        found = read_case(path)
        first = self.cases.setdefault(found.id, found)
        if first.path.resolve() != path.resolve():
            raise MalformedCase(path, [f"its id {found.id} is a duplicate: {first.path} has it too"])
        return found

    def get(self, case_id: str) -> CaseFile:
        if case_id not in self.cases:
            raise UserError(
                f"unknown case {case_id!r}.{suggestion(case_id, self.cases)} `distrepro list` shows them all."
            )
        return self.cases[case_id]

    def select(self, case_ids: Sequence[str] = (), package: str | None = None) -> list[CaseFile]:
        """The named cases; with none named, all of the package's, or all. Each once for each package."""
        files = [self.get(case_id) for case_id in dict.fromkeys(case_ids)] or list(self.cases.values())
        chosen = [each for file in files for each in file.on_each_package()]
        if package is None:
            return chosen
        name = canonicalize_name(package)
        if case_ids and (stranger := next((f for f in files if not case_file(self.cases, name, f.id)), None)):
            raise UserError(f"{stranger.id} is a case for {stranger.package}, not for {package}")
        if not (matching := [case for case in chosen if case.package == name]):
            raise UserError(
                f"no case is about the package {package!r}.{suggestion(name, self.packages())} "
                "Give --script, or --cases with a folder of your own cases."
            )
        return matching

    def packages(self) -> list[str]:
        return sorted({case.package for case in self.select()})


def load_catalog(folders: Iterable[Path] = ()) -> Catalog:
    """The bundled cases, and those in `folders`, each a folder or one file."""
    catalog = Catalog()
    # Telling a case from other files costs more than reading it, and ours are told by their names.
    bundled = sorted(BUNDLED.rglob("[!_.]*.py"))
    for path in [*bundled, *(path for folder in folders for path in _case_files(folder))]:
        try:
            catalog.add(path)
        except UserError as error:
            catalog.refused.append(error)
    return catalog


def _case_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder.absolute()]
    if not folder.is_dir():
        raise UserError(f"the folder of cases {folder} does not exist")
    found = []
    for entry in sorted(folder.absolute().iterdir()):
        if is_case_file(entry):
            found.append(entry)
        elif _may_hold_cases(entry):
            found += _case_files(entry)
    return found


def _may_hold_cases(entry: Path) -> bool:
    hidden = entry.name.startswith((".", "_")) or entry.is_symlink()
    return entry.is_dir() and not hidden and not (entry / "pyvenv.cfg").exists()
