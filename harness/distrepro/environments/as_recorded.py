"""What the recorded results say of the dependencies with which a release was seen to work."""

from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import Version

from distrepro.environments.requirements import Pins
from distrepro.grouping import grouped
from distrepro.results import storage
from distrepro.results.merging import is_decided_run
from distrepro.results.model import Result
from distrepro.results.ranges import release_version
from distrepro.results.setups import dependency_versions
from distrepro.versions import parse_release

AS_OF = "as of "  # how a result's note on its dependencies starts, if they were dated


@dataclass(frozen=True)
class RecordedDependencies:
    pins: Pins  # a result names only the frameworks and numpy
    date: str  # for all the others


def recorded_dependencies(package: str) -> dict[Version | None, RecordedDependencies]:
    """By release."""
    path = storage.RECORDED / f"{package}.json"
    results = storage.load(path) if path.exists() else []
    usable = [each for each in results if is_decided_run(each) and "with" not in each.environment]
    return {release: _dependencies_of(own) for release, own in grouped(usable, release_version).items()}


def _dependencies_of(results: list[Result]) -> RecordedDependencies:
    """The earliest run counts, since a later one may have used an environment that was built before it."""
    in_order = sorted(results, key=_date_of)
    pins: Pins = {}
    for result in in_order:
        for name, version in dependency_versions(result).items():
            if name != "torch" and (release := parse_release(version)):
                pins.setdefault(canonicalize_name(name), f"{name}=={release}")
    return RecordedDependencies(pins, _date_of(in_order[0]))


def _date_of(result: Result) -> str:
    note = result.environment.get("dependencies", "")
    return note.removeprefix(AS_OF) if note.startswith(AS_OF) else result.date
