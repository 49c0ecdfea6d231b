"""Looks at the Python under test from inside it: what is installed, and what imports."""

import importlib
import importlib.metadata
import importlib.util
import platform
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from distrepro import frameworks
from distrepro.ranks.worker.channel import Message


class Missing(Exception):
    """No candidate for the component exists."""


class Examine(Message):
    package: str
    distributions: Sequence[str]  # whose versions to give
    component: Sequence[str] = ()
    imports: Sequence[str] = ()


class Installation(Message):
    state: Literal["ready", "absent", "not-installed", "import"]
    version: str | None
    versions: dict[str, str | None]
    python: str
    platform: str
    error: str = ""  # why an import failed
    evidence: str = ""


def examine(question: Examine) -> Installation:
    package, machine = question.package, f"{sys.platform}-{platform.machine()}"
    versions = {name: _installed_version(name) for name in question.distributions}
    found = Installation("ready", _installed_version(package), versions, platform.python_version(), machine)
    if found.version is None and not any(map(_is_importable, _module_names(package))):
        return replace(found, state="not-installed")
    try:
        found = replace(found, version=_imported_version(package, import_package(package)))
        if question.component:
            find_component(package, question.component)
        for module in question.imports:
            importlib.import_module(module)
    except Missing:
        return replace(found, state="absent")
    except BaseException as error:
        summary = f"an import failed: {traceback.format_exception_only(error)[-1].strip()}"
        own = {module.partition(".")[0] for module in question.imports}
        if isinstance(error, ModuleNotFoundError) and error.name in own:
            summary += ". If the case itself imports that, name it in `requires`"
        return replace(found, state="import", error=summary, evidence=traceback.format_exc())
    return found


def import_package(package: str) -> ModuleType:
    names = _module_names(package)
    return importlib.import_module(next(filter(_is_importable, names), names[0]))


def find_component(package: str, candidates: Sequence[str]) -> Any:
    """The first that exists. A module that exists and does not import is an error, not an absence."""
    for candidate in candidates:
        module, _, name = candidate.partition(":")
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            is_own = "." in (error.name or "") or error.name in _module_names(package)  # it may be renamed
            if is_own and f"{module}.".startswith(f"{error.name}."):
                continue
            raise
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not None:
            return found
    raise Missing(f"none of {', '.join(candidates)} exists")


def _module_names(package: str) -> list[str]:
    if declared := frameworks.package(package).modules:
        return list(declared)
    usual = package.replace("-", "_")
    if _is_importable(usual) or _installed_version(package) is None:
        return [usual]
    owners = importlib.metadata.packages_distributions()
    own_name = importlib.metadata.distribution(package).name
    return sorted(name for name in owners if own_name in owners[name] and name[0] != "_") or [usual]


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _imported_version(package: str, module: ModuleType) -> str:
    """The metadata's version, unless the module came from elsewhere, such as a checkout on PYTHONPATH."""
    installed = _installed_version(package)
    if installed:
        distribution = importlib.metadata.distribution(package)
        home = Path(str(distribution.locate_file(""))).resolve()
        location = module.__file__ or next(iter(module.__path__))
        if Path(location).resolve().is_relative_to(home):
            return installed
        if '"editable": true' not in (distribution.read_text("direct_url.json") or ""):
            installed = None
    return str(getattr(module, "__version__", None) or installed or "unknown")
