"""Lists a package's releases from the configured indexes and find-links."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from distrepro.environments.requirements import local_path
from distrepro.environments.sources.installer import Installer
from distrepro.errors import UserError
from distrepro.grouping import grouped
from distrepro.text import redacted
from distrepro.versions import checked_version, parse_filename, release_of

_File = dict[str, Any]  # as an index's JSON describes one


@dataclass(frozen=True)
class Listed:
    version: Version
    requires_python: str = ""
    date: str = ""  # of the upload, where the index gives it
    yanked: bool = False


class Index:
    def __init__(self, installer: Installer) -> None:
        from distrepro.environments.sources.fetching import fetch  # slow, and most commands need no index

        self._installer, self._fetch = installer, fetch
        self._files: dict[str, list[Listed]] = {}
        self._reading = threading.Lock()

    def releases(self, package: str) -> list[Listed]:
        """Oldest first. Builds such as 2.13.0 and 2.13.0+cpu are one release."""
        return _merged(self._all_files(package), release_of)

    def builds(self, package: str) -> list[Listed]:
        return _merged(self._all_files(package), lambda build: build)

    def listed_at(self, package: str, page: str) -> list[Listed]:
        """The package's files on this page alone."""
        try:
            if path := local_path(page):
                files = _local_files(path)
            else:
                login = self._installer.configuration.login_for(page)
                files = _files_on(self._fetch(page, self._installer.pip, login))
            return [listed for file in files if (listed := _listed(file, package))]
        except OSError as error:  # as those of requests are
            response = getattr(error, "response", None)
            reason = str(error) if response is None else f"HTTP {response.status_code} {response.reason}"
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            reason = f"it is not a package index ({error})"
        advice = "Check the network and pip's or uv's settings."
        raise UserError(redacted(f"cannot read the index at {page} ({reason}). {advice}"))

    def select(self, package: str, specifier: SpecifierSet) -> list[str]:
        """Yanked releases count only when pinned, and pre-releases and single builds only when asked for."""
        pins = [part.version for part in specifier if part.operator in ("==", "===")]
        pinned = any("*" not in pin for pin in pins)
        listed = self.builds(package) if any("+" in pin for pin in pins) else self.releases(package)
        usable = [release.version for release in listed if pinned or not release.yanked]
        wanted = bool(specifier.prereleases)
        matching = [version for version in usable if specifier.contains(version, prereleases=wanted)]
        if not matching:
            raise UserError(
                f"no release of {package} matches {str(specifier) or 'but pre-releases'}: "
                f"the index has {listed[0].version} to {listed[-1].version}"
            )
        return [str(version) for version in matching]

    def find(self, package: str, version: str) -> Listed:
        """A release, or one build of it."""
        wanted = checked_version(version)
        for listed in self.builds(package) if wanted.local else self.releases(package):
            if listed.version == wanted:
                return listed
        raise UserError(f"the index has no {package} {version}")

    def pin(self, package: str, version: str) -> str:
        """A requirement for this release alone: to an installer, 1.0+fork is a better 1.0."""
        wanted = checked_version(version)
        builds = [listed.version for listed in self.builds(package)]
        others = [b for b in builds if Version(b.public) == wanted and release_of(b) != wanted]
        return f"{package}=={version}" + "".join(f",!={other}" for other in others)

    def identity(self, package: str, version: str) -> list[object]:
        """What tells this release from a namesake elsewhere, or from a local wheel since rebuilt."""
        sources, wanted = self._installer.sources, checked_version(version)
        folders = [path for link in sources.find_links if (path := local_path(link)) and path.is_dir()]
        local = [
            (file, file.stat().st_size, file.stat().st_mtime_ns)
            for folder in folders
            for file in sorted(folder.iterdir())
            if (build := _version_of(file.name, package)) and wanted in (build, release_of(build))
        ]
        return [package, version, [redacted(index) for index in sources.indexes], local]

    def _all_files(self, package: str) -> list[Listed]:
        """Any source that fails is an error: a partial list would give wrong ranges."""
        with self._reading:  # so that threads wait for one download, and see one list
            if package not in self._files:
                sources = self._installer.sources
                pages = [*(f"{i.rstrip('/')}/{package}/" for i in sources.indexes), *sources.find_links]
                if not (own := [file for page in pages for file in self.listed_at(package, page)]):
                    where = ", ".join(map(redacted, (*sources.indexes, *sources.find_links))) or "no index"
                    raise UserError(f"unknown package {package!r}: it has no release in {where}")
                self._files[package] = own
            return self._files[package]


def parse_specifier(text: str) -> SpecifierSet:
    """A bare version means that version."""
    try:
        return SpecifierSet(f"=={text.strip()}" if text.strip()[:1].isdigit() else text)
    except InvalidSpecifier:
        raise UserError(f"{text!r} is not a version specifier such as '>=0.19,<0.20' or '==1.2.3'") from None


def _merged(files: Sequence[Listed], version_of: Callable[[Version], Version]) -> list[Listed]:
    return [
        Listed(
            version,
            requires_python=next((f.requires_python for f in found if f.requires_python), ""),
            date=min((f.date for f in found if f.date), default=""),
            yanked=all(f.yanked for f in found),
        )
        for version, found in sorted(grouped(files, lambda file: version_of(file.version)).items())
    ]


def _listed(file: _File, package: str) -> Listed | None:
    version = _version_of(str(file["filename"]), package)
    python, time = (str(file.get(name) or "") for name in ("requires-python", "upload-time"))
    return Listed(version, python, time[:10], bool(file.get("yanked"))) if version else None


@cache
def _version_of(filename: str, package: str) -> Version | None:
    named = parse_filename(filename)
    return named[1] if named and named[0] == canonicalize_name(package) else None


def _local_files(path: Path) -> list[_File]:
    page = path / "index.html" if path.is_dir() else path
    found = _files_on(page.read_bytes()) if page.is_file() else []
    unlisted = set(os.listdir(path) if path.is_dir() else ()) - {file["filename"] for file in found}
    return [*found, *({"filename": name} for name in unlisted)]


def _files_on(page: bytes) -> list[_File]:
    if page.lstrip().startswith(b"{"):
        return list(json.loads(page)["files"])
    links = _Links()
    links.feed(page.decode("utf-8", "replace"))
    return links.files


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.files: list[_File] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = {name.removeprefix("data-"): value for name, value in attrs}
        if tag == "a" and (address := found.get("href")):
            name = unquote(urlsplit(address).path.rpartition("/")[2])
            self.files.append({**found, "filename": name, "yanked": "yanked" in found})
