"""Lists a package's releases from the configured indexes and find-links."""

import base64
import http.client
import json
import netrc
import os
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from distrepro.environments.installer import Installer
from distrepro.environments.requirements import local_path
from distrepro.errors import UserError
from distrepro.text import redacted

MAX_PAGE_BYTES = 64 * 2**20
TIMEOUT = 30.0

_ANY = SpecifierSet()
_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"


@dataclass(frozen=True)
class Listed:
    version: Version
    requires_python: str = ""
    date: str = ""  # of the upload, where the index gives it
    yanked: bool = False


@dataclass(frozen=True)
class _File:
    name: str
    requires_python: str = ""
    date: str = ""
    yanked: bool = False


class Index:
    def __init__(self, installer: Installer) -> None:
        self._installer = installer
        self._listings: dict[str, list[Listed]] = {}

    def releases(self, package: str) -> list[Listed]:
        """Oldest first. Any source that fails is an error: a partial list would give wrong ranges."""
        if package not in self._listings:
            sources = self._installer.sources
            pages = [f"{index.rstrip('/')}/{package}/" for index in sources.indexes]
            if not (found := self.listed_at(package, [*pages, *sources.find_links])):
                where = ", ".join(map(redacted, (*sources.indexes, *sources.find_links))) or "no index"
                raise UserError(f"unknown package {package!r}: it has no release in {where}")
            self._listings[package] = found
        return self._listings[package]

    def listed_at(self, package: str, pages: Sequence[str]) -> list[Listed]:
        files: dict[Version, list[_File]] = {}
        for page in pages:
            for file in _files_at(page, self._installer.pip):
                if version := _version_of(file.name, package):
                    files.setdefault(version, []).append(file)
        return [
            Listed(
                version,
                requires_python=next((f.requires_python for f in found if f.requires_python), ""),
                date=min((f.date for f in found if f.date), default=""),
                yanked=all(f.yanked for f in found),
            )
            for version, found in sorted(files.items())
        ]

    def select(self, package: str, specifier: SpecifierSet = _ANY) -> list[str]:
        """Yanked releases count only when pinned, and pre-releases only when asked for."""
        pinned = any(part.operator in ("==", "===") and "*" not in part.version for part in specifier)
        listed = self.releases(package)
        usable = [release.version for release in listed if pinned or not release.yanked]
        wanted = bool(specifier.prereleases)
        matching = [version for version in usable if specifier.contains(version, prereleases=wanted)]
        if not matching:
            raise UserError(
                f"no release of {package} matches {str(specifier) or 'but pre-releases'}: "
                f"the index has {listed[0].version} to {listed[-1].version}"
            )
        return [str(version) for version in matching]

    def identity(self, package: str, version: str) -> list[object]:
        """What tells this release from a namesake elsewhere, or from a local wheel since rebuilt."""
        sources = self._installer.sources
        folders = [path for link in sources.find_links if (path := local_path(link)) and path.is_dir()]
        local = [
            (file, file.stat().st_size, file.stat().st_mtime_ns)
            for folder in folders
            for file in sorted(folder.iterdir())
            if _version_of(file.name, package) == Version(version)
        ]
        return [package, version, [redacted(index) for index in sources.indexes], local]


def parse_specifier(text: str) -> SpecifierSet:
    """A bare version means that version."""
    try:
        return SpecifierSet(f"=={text.strip()}" if text.strip()[:1].isdigit() else text)
    except InvalidSpecifier:
        raise UserError(f"{text!r} is not a version specifier such as '>=0.19,<0.20' or '==1.2.3'") from None


def _version_of(filename: str, package: str) -> Version | None:
    parse = parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename
    try:
        name, version, *_ = parse(filename)
    except ValueError:
        return None
    return version if name == canonicalize_name(package) else None


def _files_at(address: str, pip: Mapping[str, str]) -> list[_File]:
    try:
        if path := local_path(address):
            return _local_files(path)
        return _parse(_download(address, pip))
    except urllib.error.HTTPError as error:
        # Indexes served from a storage bucket, such as PyTorch's, say 403 for a name that they lack.
        if error.code == 404 or (error.code == 403 and "AmazonS3" in error.headers.get("Server", "")):
            return []
        reason = f"HTTP {error.code} {error.reason}"
    except http.client.InvalidURL:
        reason = "its address is not valid"
    except (OSError, http.client.HTTPException) as error:
        reason = str(getattr(error, "reason", error))
    except (ValueError, KeyError, TypeError) as error:
        reason = f"it is not a package index ({error})"
    advice = "Check the network and pip's or uv's settings."
    raise UserError(redacted(f"cannot read the index at {address} ({reason}). {advice}"))


def _local_files(path: Path) -> list[_File]:
    page = path / "index.html" if path.is_dir() else path
    found = _parse(page.read_bytes()) if page.is_file() else []
    unlisted = set(os.listdir(path) if path.is_dir() else ()) - {file.name for file in found}
    return [*found, *map(_File, sorted(unlisted))]


def _download(address: str, pip: Mapping[str, str]) -> bytes:
    parts = urlsplit(address)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(bare, headers={"Accept": _ACCEPT})
    if login := _login(address):
        # Unredirected, so that the password does not follow a redirect to another host.
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    context = ssl.create_default_context()
    if "cert" in pip:
        context.load_verify_locations(pip["cert"])
    trusted = f"{pip.get('trusted-host', '')} {os.environ.get('UV_INSECURE_HOST', '')}".split()
    if parts.hostname in trusted or f"{parts.hostname}:{parts.port}" in trusted:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxies = dict.fromkeys(("http", "https"), pip["proxy"]) if "proxy" in pip else None
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler(proxies)
    )
    with opener.open(request, timeout=TIMEOUT) as response:
        content: bytes = response.read(MAX_PAGE_BYTES + 1)
    if len(content) > MAX_PAGE_BYTES:
        raise ValueError(f"the page is larger than the limit of {MAX_PAGE_BYTES // 2**20} MiB")
    return content


def _login(address: str) -> str | None:
    parts = urlsplit(address)
    if parts.username is not None:
        return f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    with suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or ""):
            return f"{entry[0]}:{entry[2]}"
    return None


def _parse(page: bytes) -> list[_File]:
    if page.lstrip().startswith(b"{"):
        return list(_json_files(page))
    links = _Links()
    links.feed(page.decode("utf-8", "replace"))
    return links.files


def _json_files(page: bytes) -> Iterator[_File]:
    for file in json.loads(page)["files"]:
        name, python, date = file["filename"], file.get("requires-python"), file.get("upload-time")
        yield _File(name, python or "", (date or "")[:10], bool(file.get("yanked")))


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.files: list[_File] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = {name: value or "" for name, value in attrs}
        if tag == "a" and "href" in found:
            name = unquote(urlsplit(found["href"]).path.rpartition("/")[2])
            python, date = found.get("data-requires-python", ""), found.get("data-upload-time", "")
            self.files.append(_File(name, python, date[:10], "data-yanked" in found))
