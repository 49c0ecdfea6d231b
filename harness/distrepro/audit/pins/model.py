"""What a file says about one package."""

import re
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from distrepro.audit.pins.parsing import unreadable
from distrepro.versions import parse_version

Alternatives = tuple[SpecifierSet, ...]  # any one of them will do


@dataclass(frozen=True)
class Pin:
    package: str
    text: str  # the versions as the file writes them
    where: str  # the file, and the line where the format has lines
    rules: tuple[Alternatives, ...] = ()  # all of them must hold
    unreleased: str = ""  # why this is no release, such as "it is built from source"
    condition: str = ""  # the marker, extra or group under which it applies
    standalone: bool = False  # the file's other pins of the package do not bear on it

    def allows(self, version: Version) -> bool:
        return all(any(option.contains(version, prereleases=True) for option in rule) for rule in self.rules)

    @property
    def exact(self) -> Version | None:
        for rule in self.rules:
            for clause in rule[0] if len(rule) == 1 else ():
                if clause.operator in ("==", "===") and (version := parse_version(clause.version)):
                    return version
        return None


FROM_SOURCE = "it is built from a repository, a folder or an archive"
NO_VERSION = "its version is not one that PEP 440 knows"


def installed(name: str, version: str, where: str, *, from_source: bool = False, condition: str = "") -> Pin:
    """An entry of a lock file or a listing: one version, whatever the other entries say."""
    if not re.fullmatch(r"[\w~.-]+", name, re.ASCII):  # an interrupted pip leaves names such as ~umpy
        raise unreadable(where, name, "a package's name")
    parsed = parse_version(version)
    unreleased = FROM_SOURCE if from_source else "" if parsed else NO_VERSION
    return Pin(
        canonicalize_name(name),
        f"=={version}" if version else "",
        where,
        rules=() if unreleased else ((SpecifierSet(f"=={parsed}"),),),
        unreleased=unreleased,
        condition=condition,
        standalone=True,
    )
