"""What a release needs beside it, where that differs from what it declares."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import Version

from distrepro import frameworks
from distrepro.errors import UserError
from distrepro.frameworks import jax
from distrepro.text import one_line, redacted
from distrepro.versions import checked_version

TORCH_VERSION = "2.13.0"

Pins = dict[str, str]  # a package's name, and the requirement line that pins it


def parse_requirement(text: str) -> Requirement:
    try:
        requirement = Requirement(text)
    except (ValueError, RecursionError):
        raise UserError(
            f"{one_line(redacted(text))!r} is not a requirement such as 'numpy<2' or "
            "'name @ file:///path/to.whl'"
        ) from None
    if requirement.url and ":" not in requirement.url:  # uv would write a bare path back without its name
        requirement.url = Path(os.path.abspath(requirement.url)).as_uri()
    return requirement


def pins_from(lines: Iterable[str]) -> Pins:
    return {name_of(parse_requirement(line)): line for line in lines}


def applicable(lines: Iterable[str], python_version: str) -> list[Requirement]:
    """Those whose markers hold on that Python."""
    minor = ".".join(python_version.split(".")[:2])
    facts = {"extra": "", "python_version": minor, "python_full_version": python_version}
    found = []
    for requirement in map(parse_requirement, lines):
        try:
            if not requirement.marker or requirement.marker.evaluate(facts):
                found.append(requirement)
        except (ValueError, KeyError):
            raise UserError(f"cannot evaluate the marker in {redacted(str(requirement))!r}") from None
    return found


def first_unmet(asked: Iterable[Requirement], pins: Pins) -> str:
    """What uv gave in the place of a requirement, as its overrides let it. Empty where all are met."""
    for requirement in asked:
        pin = pins.get(name_of(requirement))
        if not pin or not _meets(parse_requirement(pin), requirement):
            return redacted(f"uv gave {pin or 'nothing'} for {requirement}")
    return ""


def refuse_unmet(asked: Iterable[Requirement], pins: Pins) -> None:
    if unmet := first_unmet(asked, pins):
        raise UserError(
            f"{unmet}. Take it out of uv's overrides and excludes (UV_OVERRIDE, UV_EXCLUDE, uv.toml or "
            "pyproject.toml)."
        )


def _meets(pin: Requirement, asked: Requirement) -> bool:
    if not (asked.specifier or asked.url):
        return True
    if asked.url or pin.url:
        return _place(asked.url) == _place(pin.url)
    return all(asked.specifier.contains(exact.version, prereleases=True) for exact in pin.specifier)


def _place(url: str | None) -> str:
    """Without the login, which is not stored, and the git ref, which uv replaces with a hash."""
    parts = urlsplit(url or "")
    return f"{parts.hostname or ''}{unquote(parts.path).partition('@')[0]}"


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def package_name(text: str) -> str:
    try:
        return canonicalize_name(text, validate=True)
    except InvalidName:
        raise UserError(f"{redacted(text)!r} is not the name of a package") from None


def framework_of(package: str) -> str:
    """Where no case says so."""
    return "jax" if package in jax.LIBRARIES else frameworks.package(package).framework


def checked_additions(texts: Iterable[str], package: str) -> tuple[str, ...]:
    """What the user gave with --with."""
    requirements = [parse_requirement(text) for text in texts]
    for requirement in requirements:
        if name_of(requirement) == package:
            raise UserError(f"--with cannot name {package}, the package that is being tested")
        path = local_path(requirement.url or "://")
        if path and not path.is_file():  # an edit in a folder would go unseen, and saved results with it
            raise UserError(f"--with {requirement.name}: {path} is not a file. Build a wheel and give that.")
    return tuple(map(str, requirements))


def local_path(address: str) -> Path | None:
    if address.startswith("file:"):
        return Path(unquote(urlsplit(address).path))
    return None if "://" in address else Path(address)


def file_stamps(requirements: Iterable[str]) -> list[tuple[int, int]]:
    """Tells a local wheel from the one that it replaced."""
    return stamps_of(local_path(parse_requirement(text).url or "://") for text in requirements)


def stamps_of(paths: Iterable[Path | None]) -> list[tuple[int, int]]:
    return [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path and os.path.isfile(path)]


def build_variables(package: str) -> dict[str, str]:
    usual = frameworks.package(package).build_variables
    return {name: os.environ.get(name, value) for name, value in usual.items()}


def short_lists(package: str) -> dict[Version, list[str]]:
    lists = frameworks.package(package).short_requirements
    return {Version(release): text.split(", ") for release, text in lists.items()}


def undeclared(package: str, version: str) -> list[str]:
    known, parsed = frameworks.package(package).undeclared.items(), checked_version(version)
    return [line for releases, line in known if SpecifierSet(releases).contains(parsed, prereleases=True)]


def dependencies(
    package: str, version: str, declared: Sequence[Requirement], *, widely: bool = False
) -> list[Requirement]:
    """A release's own list, else the nearest earlier one, else what it declares.

    `widely` is for a release that outgrew the list: all that it declares, and the list without its pins.
    """
    lists = short_lists(package)
    if not lists:
        return [*declared, *map(Requirement, undeclared(package, version))]
    nearest = max((known for known in lists if known <= checked_version(version)), default=min(lists))
    listed = [Requirement(line) for line in lists[nearest]]
    if widely:
        for requirement in listed:
            requirement.specifier = SpecifierSet()
        return [*declared, *listed]
    unpinned = {name_of(requirement) for requirement in listed if not requirement.specifier}
    return [*listed, *(requirement for requirement in declared if name_of(requirement) in unpinned)]


def overridden(requirements: Sequence[Requirement], chosen: Sequence[Requirement]) -> list[Requirement]:
    """A version that the user names replaces the one that the release asks for. Its extras stay."""
    pinned = {name_of(requirement) for requirement in chosen if requirement.specifier or requirement.url}
    kept = [each for each in requirements if name_of(each) not in pinned]
    extras = [each for each in requirements if name_of(each) in pinned and each.extras]
    return [
        *kept,
        *(Requirement(f"{each.name}[{','.join(sorted(each.extras))}]") for each in extras),
        *chosen,
    ]


def torch_requirements(requirements: Iterable[Requirement], chosen: Iterable[Requirement]) -> list[str]:
    """The shared torch, unless the user names another or the release rules it out."""
    if named := [str(r) for r in chosen if name_of(r) == "torch" and (r.specifier or r.url)]:
        return named
    asked = [r for r in requirements if name_of(r) == "torch"]
    if all(TORCH_VERSION in requirement.specifier for requirement in asked):
        return [f"torch=={TORCH_VERSION}"]
    return [f"torch{requirement.specifier}" for requirement in asked]
