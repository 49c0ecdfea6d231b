"""pyproject.toml: the standard tables, and those of setuptools, uv, Poetry, PDM, Hatch, Rye and pixi."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from distrepro.audit.pins import pixi
from distrepro.audit.pins.dialects import poetry_versions
from distrepro.audit.pins.model import FROM_SOURCE, SOURCE_KEYS, Pin, name_on_index
from distrepro.audit.pins.parsing import Table, check_length, field, shaped, unreadable
from distrepro.audit.pins.requirements import Reader, parse_requirement
from distrepro.audit.pins.setup_files import setuptools_pins
from distrepro.errors import UserError
from distrepro.files import read_text


def pins(path: Path, document: Table) -> Iterator[Pin]:
    yield from _listed(path, field(document, "project.dependencies", list, path))
    for extra, entries in field(document, "project.optional-dependencies", dict, path).items():
        yield from _under(f"extra {extra}", _listed(path, entries))
    yield from _listed(path, field(document, "tool.uv.constraint-dependencies", list, path))
    yield from _uv_sources(path, field(document, "tool.uv.sources", dict, path))
    yield from _poetry(path, field(document, "tool.poetry.dependencies", dict, path))
    yield from pixi.pins(path, field(document, "tool.pixi", dict, path))
    yield from hatch_pins(path, field(document, "tool.hatch", dict, path))
    # A group can be installed without the project, and an override ignores it.
    for label, found in _groups(path, document):
        yield from (replace(pin, standalone=True) for pin in _under(label, found))
    yield from _dynamic(path, document)


def hatch_pins(path: Path, hatch: Table) -> Iterator[Pin]:
    for name, settings in field(hatch, "envs", dict, path).items():
        for key in ("dependencies", "extra-dependencies"):
            found = _listed(path, field(shaped(settings, dict, path, name), key, list, path))
            yield from (replace(pin, standalone=True) for pin in _under(f"environment {name}", found))


def _groups(path: Path, document: Table) -> Iterator[tuple[str, Iterable[Pin]]]:
    for keys in ("dependency-groups", "tool.pdm.dev-dependencies"):
        for name, entries in field(document, keys, dict, path).items():
            yield f"group {name}", _listed(path, entries)
    for tool in ("uv", "rye"):
        yield "group dev", _listed(path, field(document, f"tool.{tool}.dev-dependencies", list, path))
    yield "override", _listed(path, field(document, "tool.uv.override-dependencies", list, path))
    yield "group dev", _poetry(path, field(document, "tool.poetry.dev-dependencies", dict, path))
    for name, group in field(document, "tool.poetry.group", dict, path).items():
        dependencies = field(shaped(group, dict, path, name), "dependencies", dict, path)
        yield f"group {name}", _poetry(path, dependencies)


def _under(label: str, found: Iterable[Pin]) -> Iterator[Pin]:
    return (replace(pin, condition=", ".join(filter(None, [label, pin.condition]))) for pin in found)


def _listed(path: Path, entries: object) -> Iterator[Pin]:
    for entry in shaped(entries, list, path, "each extra and group"):
        if not (isinstance(entry, dict) and "include-group" in entry):  # that group is read in its turn
            written = shaped(entry, str, path, "each requirement").strip()
            yield parse_requirement(written.removeprefix("-e "), str(path))


def _dynamic(path: Path, document: Table) -> Iterator[Pin]:
    """Dependencies that the build reads from requirements files."""
    tool = field(document, "tool.setuptools.dynamic", dict, path)
    if "dependencies" in tool:
        yield from _files(path, tool["dependencies"])
    for extra, entry in field(tool, "optional-dependencies", dict, path).items():
        yield from _under(f"extra {extra}", _files(path, entry))
    dynamic = field(document, "project.dynamic", list, path)
    for key in ("dependencies", "optional-dependencies"):
        if key in dynamic and key not in tool and not field(document, "tool.poetry", dict, path):
            builds = [each for each in map(path.with_name, ("setup.py", "setup.cfg")) if each.is_file()]
            if not (found := [pin for each in builds for pin in setuptools_pins(each, read_text(each))]):
                raise UserError(
                    f"{path} leaves its {key} to the build; audit a lock file or `pip freeze` instead"
                )
            yield from found
            return


def _files(path: Path, entry: object) -> Iterator[Pin]:
    names = shaped(entry, dict, path, "each entry of tool.setuptools.dynamic").get("file")
    reader = Reader()
    for name in names if isinstance(names, list) else [names]:
        yield from reader.include(shaped(name, str, path, "a dynamic entry's file"), path, str(path))


def _uv_sources(path: Path, sources: Table) -> Iterator[Pin]:
    for name, value in sources.items():
        for entry in value if isinstance(value, list) else [value]:
            source = shaped(entry, dict, path, f"the source of {name}")
            if source.keys() & SOURCE_KEYS:
                limits = [f"{key} {source[key]}" for key in ("extra", "group") if key in source]
                condition = ", ".join(filter(None, [*limits, field(source, "marker", str, path)]))
                yield Pin(name_on_index(name), "", str(path), unreleased=FROM_SOURCE, condition=condition)


def _poetry(path: Path, dependencies: Table) -> Iterator[Pin]:
    for name, value in dependencies.items():
        for entry in value if isinstance(value, list) else [value]:
            table = {"version": entry} if isinstance(entry, str) else shaped(entry, dict, path, name)
            if name != "python":
                # A list holds alternatives, so they do not narrow each other.
                yield replace(_poetry_pin(path, name, table), standalone=isinstance(value, list))


def _poetry_pin(path: Path, name: str, table: Table) -> Pin:
    limits = [f"{key} {table[key]}" for key in ("python", "platform") if key in table]
    optional = "optional" if table.get("optional") else ""
    condition = ", ".join(filter(None, [optional, *limits, field(table, "markers", str, path)]))
    pin = Pin(name_on_index(name), "", str(path), condition=condition)
    if table.keys() & SOURCE_KEYS:
        return replace(pin, unreleased=FROM_SOURCE)
    versions = field(table, "version", str, path)
    check_length(versions, str(path))
    try:
        return replace(pin, text=f" {versions}".rstrip(), rules=(poetry_versions(versions),))
    except ValueError:
        raise unreadable(str(path), f"{name} = {versions}", "a version constraint such as ^1.2") from None
