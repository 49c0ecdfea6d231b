"""Builds the line that repeats a run: with the same frameworks, on any machine."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from distrepro.environments.requirements import name_of, parse_requirement
from distrepro.environments.targets import Target
from distrepro.errors import UserError
from distrepro.results.model import Result
from distrepro.results.setups import dependency_versions
from distrepro.text import redacted
from distrepro.versions import parse_release


def shell_line(words: Sequence[str], indexes: Sequence[str] = ()) -> str:
    """`indexes` are those that the command needs beside the user's own."""
    setting = f"PIP_EXTRA_INDEX_URL={shlex.quote(' '.join(map(redacted, indexes)))} " if indexes else ""
    return setting + shlex.join(words)


def target_words(target: Target) -> list[str]:
    if commit := target.commit:
        return ["--git", f"{commit.repository.shown}@{commit.hash}"]
    return ["--versions", target.version]


def repeated(flag: str, values: Iterable[object]) -> list[str]:
    return [word for value in values for word in (flag, str(value))]


def pins_of(result: Result, required: Iterable[str], unpinned: Collection[str] = ()) -> list[str]:
    try:
        added = shlex.split(str(result.environment.get("with", "")))
    except ValueError as error:
        raise UserError(f'a result of {result.case} has a "with" that cannot be read: {error}') from error
    return pins_for(dependency_versions(result), added, required, unpinned)


def pins_for(
    versions: Mapping[str, str], added: Iterable[str], required: Iterable[str], unpinned: Collection[str] = ()
) -> list[str]:
    """What the user `added`, and a pin for each of the `versions` but those in `unpinned`.

    `required` are the case's requirements, whose extras and addresses a pin must not displace.
    """
    chosen = [parse_requirement(redacted(text)) for text in added]
    asked = [*chosen, *map(parse_requirement, required)]
    pins = {}
    for name, text in versions.items():
        name, release = canonicalize_name(name), parse_release(text)
        own = [requirement for requirement in asked if name_of(requirement) == name]
        is_chosen = any(name_of(requirement) == name for requirement in chosen)
        # A development build or a fork came from somewhere else than the index.
        is_on_index = release and not (release.is_devrelease or release.local)
        is_settled = any(each.url or (each in chosen and _is_exact(each)) for each in own)
        if is_on_index and not is_settled and (is_chosen or name not in unpinned):
            pins[name] = pin = parse_requirement(name)
            pin.extras = {extra for requirement in own for extra in requirement.extras}
            pin.specifier = SpecifierSet(f"=={release}")
    return [*(str(each) for each in chosen if name_of(each) not in pins), *map(str, pins.values())]


def _is_exact(requirement: Requirement) -> bool:
    return any(part.operator in ("==", "===") and "*" not in part.version for part in requirement.specifier)
