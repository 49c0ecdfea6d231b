"""The cases that vet can try on a script, which are those with a bundled patch, and their upgrades."""

from collections.abc import Mapping, Sequence
from functools import partial

from distrepro.audit.findings import Bug, bugs_by_package, found_by_runs, left_out
from distrepro.audit.ranking import upgrade_for
from distrepro.cases.catalog import Catalog
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.results.model import Result
from distrepro.results.storage import load_recorded
from distrepro.vetting.judges.known_bugs import KnownBug


def known_bugs(catalog: Catalog) -> list[KnownBug]:
    bugs = bugs_by_package(load_recorded(), catalog.cases)
    found = []
    for file in [each for case in catalog.cases.values() for each in case.on_each_package()]:
        if file.fix_line:
            bug = next(each for each in bugs[file.package] if each.id == file.id)
            modules = [
                name
                for name in file.imports
                if file.package == "torch" and name.startswith("torch.distributed.")
            ]
            if file.package == "torch" and not modules:  # gloo's own, which a run on GPUs does not meet
                continue
            clear = {str(each.version): each.clear for each in bug.releases}
            cure = partial(_cure, bugs, file.package, file.id)
            found.append(
                KnownBug(file.id, file.package, file.case.title, file.fix_line, modules, clear, cure)
            )
    return found


def _cure(bugs: Mapping[str, Sequence[Bug]], package: str, case_id: str, version: str) -> str | None:
    """The upgrade that `check` would advise, had it found the bug."""
    result = Result(case_id, package, version, DEFAULT_RANKS, "affected", "none", "")
    hit = list(found_by_runs([result], bugs))
    upgrade = upgrade_for(hit, [*hit, *left_out(hit, bugs)])
    return str(upgrade.version) if upgrade else None
