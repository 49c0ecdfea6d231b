"""The cases that vetting can try on a script: those with a bundled patch."""

from distrepro.cases.catalog import Catalog
from distrepro.results import ranges
from distrepro.results.storage import load_recorded
from distrepro.vetting.judges.known_bugs import KnownBug


def known_bugs(catalog: Catalog) -> list[KnownBug]:
    recorded = ranges.by_case(load_recorded())
    found = []
    for file in [each for case in catalog.cases.values() for each in case.on_each_package()]:
        if file.fix_line:
            releases = ranges.releases(recorded.get((file.package, file.id), ()))
            modules = [
                name
                for name in file.imports
                if file.package == "torch" and name.startswith("torch.distributed.")
            ]
            if file.package == "torch" and not modules:  # gloo's own, which a run on GPUs does not meet
                continue
            clear = {str(each.version): each.clear for each in releases}
            found.append(KnownBug(file.id, file.package, file.case.title, file.fix_line, modules, clear))
    return found
