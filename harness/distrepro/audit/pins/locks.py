"""uv.lock, poetry.lock, pdm.lock and pylock.toml. Each may hold a package at several versions."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from distrepro.audit.pins.model import Pin, installed
from distrepro.audit.pins.parsing import Table, check_length, field, shaped
from distrepro.errors import UserError
from distrepro.text import one_line
from distrepro.versions import parse_filename

_PDM_SOURCES = {"git", "hg", "svn", "bzr", "url", "path"}


def uv_pins(path: Path, document: Table) -> Iterator[Pin]:
    _check_format(path, document["version"], ("1",))
    for entry in _entries(path, document, "package"):
        source = field(entry, "source", dict, path)
        markers = " or ".join(map(str, field(entry, "resolution-markers", list, path)))
        released = not source or "registry" in source or _is_wheel(source.get("url") or source.get("path"))
        yield _pin(path, entry, released, markers)


def poetry_pins(path: Path, document: Table) -> Iterator[Pin]:
    # Poetry writes its metadata last, so a file without has lost its end.
    if "metadata" not in document:
        raise UserError(f"{path} is cut short: a poetry.lock ends with [metadata]; lock again")
    _check_format(path, field(document, "metadata", dict, path).get("lock-version", "1"), ("1", "2"))
    for entry in _entries(path, document, "package"):
        source = field(entry, "source", dict, path)
        released = source.get("type", "legacy") == "legacy" or _is_wheel(source.get("url"))
        markers = entry.get("markers", "")  # one, or one a group
        written = dict.fromkeys(map(str, markers.values() if isinstance(markers, dict) else [markers]))
        yield _pin(path, entry, released, " or ".join(written))


def pdm_pins(path: Path, document: Table) -> Iterator[Pin]:
    _check_format(path, document["metadata"]["lock_version"], ("2", "3", "4"))
    for entry in _entries(path, document, "package"):
        released = not entry.keys() & _PDM_SOURCES or _is_wheel(entry.get("url") or entry.get("path"))
        yield _pin(path, entry, released, field(entry, "marker", str, path))


def pylock_pins(path: Path, document: Table) -> Iterator[Pin]:
    _check_format(path, document["lock-version"], ("1",))
    for entry in _entries(path, document, "packages"):
        archive = field(entry, "archive", dict, path)
        direct = entry.keys() & {"vcs", "directory", "archive"}
        released = not direct or _is_wheel(archive.get("url") or archive.get("path"))
        # The version is optional, and each file's name has it too.
        for version in [entry["version"]] if "version" in entry else _versions_of_files(path, entry):
            yield _pin(path, entry | {"version": version}, released, field(entry, "marker", str, path))


def _versions_of_files(path: Path, entry: Table) -> list[str]:
    versions = []
    for file in [*field(entry, "wheels", list, path), entry.get("sdist", {}), entry.get("archive", {})]:
        table = shaped(file, dict, path, f"each file of {entry['name']}")
        location = str(table.get("name") or table.get("url") or table.get("path")).replace("\\", "/")
        check_length(location, str(path))
        if parsed := parse_filename(unquote(_without_query(location).rpartition("/")[2])):
            versions.append(str(parsed[1]))
    return list(dict.fromkeys(versions)) or [""]


def _check_format(path: Path, version: object, known_majors: tuple[str, ...]) -> None:
    if str(version).partition(".")[0] not in known_majors:
        raise UserError(
            f"{path} has lock format {one_line(str(version), 20)}, which this distrepro does not know; "
            "upgrade distrepro, or export the lock as a requirements file"
        )


def _entries(path: Path, document: Table, key: str) -> Iterator[Table]:
    for number, entry in enumerate(field(document, key, list, path), 1):
        table = shaped(entry, dict, path, f"package {number}")
        shaped(table.get("name"), str, path, f"the name of package {number}")
        yield table


def _is_wheel(location: object) -> bool:
    return _without_query(str(location)).endswith(".whl")


def _without_query(location: str) -> str:
    return location.partition("#")[0].partition("?")[0]


def _pin(path: Path, entry: Table, released: bool, condition: str) -> Pin:
    version = field(entry, "version", str, path)
    return installed(entry["name"], version, str(path), from_source=not released, condition=condition)
