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
    near: Version | None = None  # of a build from source: the version that it claims, or its tag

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
SOURCE_KEYS = {"git", "url", "path", "file", "workspace"}  # of a table that describes a dependency
NO_VERSION = "its version is not one that PEP 440 knows"


# conda's names, and those of repositories.
ON_INDEX = {
    **dict.fromkeys(["pytorch", "pytorch-cpu", "pytorch-gpu"], "torch"),
    **dict.fromkeys(["pytorch/data", "meta-pytorch/data"], "torchdata"),
    **dict.fromkeys(["lightning-ai/metrics", "pytorchlightning/metrics"], "torchmetrics"),
    "ignite": "pytorch-ignite",
}


def name_on_index(name: str, owner: str = "") -> str:
    """`owner` is that of the repository, where the name is a repository's."""
    canonical = canonicalize_name(name)
    return ON_INDEX.get(f"{owner.lower()}/{canonical}") or ON_INDEX.get(canonical, canonical)


def installed(name: str, version: str, where: str, *, from_source: bool = False, condition: str = "") -> Pin:
    """An entry of a lock file or a listing: one version, whatever the other entries say."""
    if not re.fullmatch(r"[\w~.-]+", name, re.ASCII):  # an interrupted pip leaves names such as ~umpy
        raise unreadable(where, name, "a package's name")
    parsed = parse_version(version)
    unreleased = FROM_SOURCE if from_source else "" if parsed else NO_VERSION
    return Pin(
        name_on_index(name),
        f"=={version}" if version else "",
        where,
        rules=() if unreleased else ((SpecifierSet(f"=={parsed}"),),),
        unreleased=unreleased,
        condition=condition,
        standalone=True,
        near=parsed if unreleased else None,
    )
