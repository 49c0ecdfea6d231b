"""Finds a distribution's version, and the code that has that version. It runs in the Python under test."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec, all_suffixes
from pathlib import Path
from urllib.parse import unquote, urlsplit

from distrepro import frameworks
from distrepro.installation.origins import Places, is_at


@dataclass(frozen=True)
class Installed:
    version: str | None  # None where no metadata describes this code, as for a checkout on PYTHONPATH
    places: Places


def in_folders(name: str, folders: Sequence[str]) -> Installed | None:
    """As it was installed in one of `folders`, whatever an import would find first."""
    distribution = next(iter(metadata.distributions(name=name, path=list(folders))), None)
    if distribution is None:
        return None
    home = Path(str(distribution.locate_file(""))).absolute()
    modules = {*module_names(name), *_top_level_names(distribution)}
    places = {root: [str(path)] for module in modules for root, path in _roots(module, home / module)}
    return Installed(distribution.version, places)


def as_imported(name: str) -> Installed | None:
    """Wherever an import finds it. Imports nothing."""
    places: dict[str, list[str]] = {}
    origins = []
    for module in module_names(name):
        if spec := _spec(module):
            beside = [os.path.join(os.path.dirname(spec.origin or ""), module)] if spec.has_location else []
            folders = [*map(os.path.abspath, spec.submodule_search_locations or beside)]
            origins += [os.path.join(folder, "__init__.py") for folder in folders]
            for folder in folders:
                for root, path in _roots(module, Path(folder)):
                    places.setdefault(root, []).append(str(path))
    for distribution in metadata.distributions(name=name):
        home, project = os.path.abspath(str(distribution.locate_file(""))), _editable_project(distribution)
        homes = [os.path.join(home, module) for module in module_names(name)] + ([project] if project else [])
        if not places or any(is_at(origin, place) for origin in origins for place in homes):
            # An editable build keeps its compiled modules apart from its sources.
            also = homes if project else []
            return Installed(distribution.version, {root: [*paths, *also] for root, paths in places.items()})
    return Installed(None, places) if places else None


def module_names(package: str) -> list[str]:
    if declared := frameworks.package(package).modules:
        return list(declared)
    usual = package.replace("-", "_")
    distribution = None if _spec(usual) else next(iter(metadata.distributions(name=package)), None)
    names = _top_level_names(distribution) if distribution else []
    return [name for name in names if not name.startswith("_")] or [usual]


def is_importable(module: str) -> bool:
    return module in sys.modules or _spec(module) is not None


def _spec(module: str) -> ModuleSpec | None:
    try:
        return None if "." in module else importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None


def _top_level_names(distribution: metadata.Distribution) -> list[str]:
    names = set((distribution.read_text("top_level.txt") or "").split())
    for line in [] if names else (distribution.read_text("RECORD") or "").splitlines():
        if (path := line.partition(",")[0]).endswith((".py", ".so")):
            names.add(path.partition("/")[0] if "/" in path else path.partition(".")[0])
    return sorted(name for name in names - {"bin"} if name.isidentifier())


def _roots(name: str, path: Path) -> Iterator[tuple[str, Path]]:
    """The package or module at `path`. Others may add to a namespace, so only its parts count."""
    suffixes = all_suffixes()
    if any(os.path.isfile(f"{stem}{suffix}") for stem in (path, path / "__init__") for suffix in suffixes):
        yield name, path
    elif path.is_dir() and name.count(".") < 3:
        for part in {entry.partition(".")[0] for entry in os.listdir(path)} - {"__pycache__"}:
            yield from _roots(f"{name}.{part}", path / part) if part.isidentifier() else ()


def _editable_project(distribution: metadata.Distribution) -> str:
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    is_editable = source.get("dir_info", {}).get("editable")
    return unquote(urlsplit(source["url"]).path).rstrip("/") if is_editable else ""
