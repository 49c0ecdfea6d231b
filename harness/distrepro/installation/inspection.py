"""Looks at the Python under test from inside it: what is installed, and what imports."""

import importlib
import importlib.machinery
import os
import platform
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from distrepro.installation import installed
from distrepro.installation.installed import Installed, module_names
from distrepro.installation.origins import OriginWatch, OtherCode, Places, is_at
from distrepro.installation.spelling import respelt
from distrepro.ranks.worker.channel import Message


class Missing(Exception):
    """No candidate for the component exists."""


class Built(Message):
    """An environment that was made for one version. Code from anywhere else is not that version's."""

    home: str  # the folder that holds the package under test
    cache: str  # all its layers are in this folder
    added: Sequence[str] = ()  # the distributions that the user asked for beside it


class Question(Message):
    """For the zygotes. One that starts later answers it too, before it forks a rank."""

    def answer(self) -> Message:
        raise NotImplementedError


class Facts(Message):
    state: Literal["ready", "absent", "not-installed", "import", "other-code"]
    version: str | None
    versions: dict[str, str]  # of those that are installed
    places: Places  # where the code with those versions is
    python: str
    platform: str
    error: str = ""  # why an import failed, or which code is not the package's
    evidence: str = ""
    lookalike: str = ""  # where the component is absent: a place that is spelt nearly like it


class Examine(Question):
    package: str
    distributions: Sequence[str]  # whose versions to give
    component: Sequence[str] = ()
    imports: Sequence[str] = ()
    built: Built | None = None

    def answer(self) -> Facts:
        own = _package(self.package, self.built)
        others = {name: found for name in self.distributions if (found := _beside(name, self.built))}
        places = {
            root: paths for each in (*others.values(), own) if each for root, paths in each.places.items()
        }
        versions = {name: each.version or "unknown" for name, each in others.items()}
        machine = f"{sys.platform}-{platform.machine()}"
        version = own.version if own else None
        facts = Facts("ready", version, versions, places, platform.python_version(), machine)
        if own is None:
            return replace(facts, state="not-installed")
        strays: list[OtherCode] = []
        watch = OriginWatch(places, strays.append)
        sys.meta_path.insert(0, watch)
        try:
            facts = _after_importing(self, facts)
        finally:
            sys.meta_path.remove(watch)
        watch.check_imported()
        return replace(facts, state="other-code", error=strays[0].reason) if strays else facts


def _package(package: str, built: Built | None) -> Installed | None:
    if not built:
        return installed.as_imported(package)
    found = installed.in_folders(package, [built.home])
    # Even under a name that this release does not have, a clone is not the release.
    expected = {name: [os.path.join(built.home, name)] for name in module_names(package)}
    lacking = {name: paths for name, paths in expected.items() if not os.path.isdir(paths[0])}
    return found and replace(found, places={**lacking, **found.places})


def _beside(name: str, built: Built | None) -> Installed | None:
    if not built:
        return installed.as_imported(name)
    layers = [folder for folder in sys.path if is_at(os.path.join(folder, "_"), built.cache)]
    return installed.in_folders(name, layers)


def _after_importing(question: Examine, facts: Facts) -> Facts:
    try:
        names = module_names(question.package)
        package = importlib.import_module(next(filter(installed.is_importable, names), names[0]))
        facts = replace(
            facts, version=facts.version or str(getattr(package, "__version__", None) or "unknown")
        )
        if question.component:
            find_component(question.package, question.component)
        for module in question.imports:
            importlib.import_module(module)
    except Missing:
        return replace(facts, state="absent", lookalike=respelt(question.component))
    except BaseException as error:
        summary = f"an import failed: {import_failure(error) or summary_of(error)}"
        own = {module.partition(".")[0] for module in question.imports}
        if isinstance(error, ModuleNotFoundError) and error.name in own:
            summary += ". If the case itself imports that, name it in `requires`"
        return replace(facts, state="import", error=summary, evidence=traceback.format_exc())
    return facts


def import_failure(error: BaseException) -> str:
    """The failed import behind `error`, if there is one. A lazy package may have wrapped it."""
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) is not None and link not in chain:
        chain.append(link)
    for each in reversed(chain):
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        # A script has no spec, and the code of a module that is being imported has.
        importing = any(
            frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") for frame in frames
        )
        if isinstance(each, ImportError) or importing:
            cause = summary_of(each)
            return cause if each is error else f"{cause}; then {summary_of(error)}"
    return ""


def summary_of(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _has_no_file(module: str) -> bool:
    """In a package that has been imported. A folder on the way to the module may not import."""
    top, *parts = module.split(".")
    folders = getattr(sys.modules.get(top), "__path__", None)
    for part in parts if folders else ():
        if not (spec := importlib.machinery.PathFinder.find_spec(f"{top}.{part}", folders)):
            return True
        folders = list(spec.submodule_search_locations or [])
    return False


def find_component(package: str, candidates: Sequence[str]) -> Any:
    """The first that exists. A module that exists and does not import is an error, not an absence."""
    for candidate in candidates:
        module, _, name = candidate.partition(":")
        try:
            found: Any = importlib.import_module(module)
        except ImportError as error:
            is_own = "." in (error.name or "") or error.name in module_names(package)  # it may be renamed
            is_missing = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
            if (is_own and is_missing) or _has_no_file(module):
                continue
            raise
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not None:
            return found
    raise Missing(f"none of {', '.join(candidates)} exists")
