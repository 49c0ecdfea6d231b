"""Gives a release or a commit an environment of three layers, each built once.

torch is shared by all. The other dependencies are a small venv, shared by the releases that resolve to
the same pins. The release itself is a folder that goes in front of both.
"""

import codecs
import functools
import json
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from distrepro.environments import requirements
from distrepro.environments.as_recorded import AS_OF, RecordedDependencies, recorded_dependencies
from distrepro.environments.cache import Cache, Layer, key_of, mark_used, read_json
from distrepro.environments.layers import Layers, has_python, holds, pins_in
from distrepro.environments.pythons import Python, python_for, running_python
from distrepro.environments.requirements import Pins, applicable, name_of
from distrepro.environments.sources.index import Index
from distrepro.environments.sources.installer import Installer
from distrepro.environments.subprocesses import CommandStopped, summary
from distrepro.environments.targets import Target
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.installation.inspection import Built
from distrepro.ranks.interpreter import Interpreter
from distrepro.text import redacted
from distrepro.versions import checked_version, release_of

Dependencies = Literal[
    "usual",  # today's
    "recorded",  # those that the release's recorded results ran with
    "wide",  # all that the release declares, where a short list came first
    "dated",  # those of the day on which it came out
]

_NOTES = {"usual": "", "recorded": "as recorded", "wide": "as declared"}
_TORCH_KEEPS = ("torch", "sympy", "typing-extensions")  # today's torch does not import with old ones


@dataclass(frozen=True)
class Recipe:
    """What goes beside a target."""

    framework: str = "torch"
    required: tuple[str, ...] = ()  # by the cases
    chosen: tuple[str, ...] = ()  # by the user; these win over what the release declares
    cpu_only: bool = False  # no rank will use a GPU, so torch's CPU build will do
    as_declared: bool = False  # all that the release declares, although we have a short list for it


@dataclass(frozen=True)
class Environment:
    interpreter: Interpreter
    version: str  # as installed
    key: str  # equal for equal contents
    note: str  # how its dependencies were chosen, if not in the usual way
    built: Built  # where the ranks must find their code


class NotBuilt(UserError):
    def __init__(self, target: Target, first_error: UserError) -> None:
        super().__init__(str(first_error))
        self.summary = f"cannot install {target}: {summary(str(first_error))}"


class Environments:
    """Once made, safe to use from several threads and processes at once. A failed build raises UserError."""

    def __init__(
        self, extra_indexes: Sequence[str] = (), note: Callable[[str], None] = lambda _: None
    ) -> None:
        _make_first_calls()
        self.cache = Cache()
        self.installer = Installer(extra_indexes)
        self.index = Index(self.installer)
        self.extra_indexes = tuple(extra_indexes)
        self.note = note
        self._layers = Layers(self.cache, self.installer, self.index, note)
        self._recorded_of = functools.cache(recorded_dependencies)

    def built(self, target: Target, recipe: Recipe, kind: Dependencies = "usual") -> Environment | None:
        """The environment if it is ready. Needs neither the resolver nor the network."""
        manifest = read_json(self._manifest_path(target, recipe, kind)) or {}
        layers = [layer for name, key in manifest.get("layers", ()) if (layer := self.cache.find(name, key))]
        if not layers or [layer.folder.name for layer in layers] != manifest["folders"]:
            return None
        if not _sound(layers, target, recipe):
            return None
        return _assemble(self.cache, layers, recipe, manifest["version"], manifest["note"])

    def build(self, target: Target, recipe: Recipe, kind: Dependencies = "usual") -> Environment:
        if ready := self.built(target, recipe, kind):
            return ready
        before = self._date(target, kind)
        layers, version = self._obtain_layers(target, recipe, kind, before)
        note = AS_OF + before if before else _NOTES[kind]
        manifest = {
            "layers": [(layer.kind, layer.key) for layer in layers],
            "folders": [layer.folder.name for layer in layers],
            "version": version,
            "note": note,
        }
        write_atomically(self._manifest_path(target, recipe, kind), json.dumps(manifest))
        return _assemble(self.cache, layers, recipe, version, note)

    def each_to_try(self, target: Target, recipe: Recipe) -> Iterator[Environment]:
        """The usual environment, and then those with other dependencies, for as long as an import fails.

        Each is built when it is asked for. If none can be built, this raises `NotBuilt`.
        """
        tried: set[str] = set()
        errors: list[UserError] = []
        for kind in self.kinds_to_try(target):
            try:
                environment = self.build(target, recipe, kind)
            except UserError as error:
                errors.append(error)
                if isinstance(error, CommandStopped):
                    break
                if kind != "usual":
                    self.note(f"{target} cannot be tried with other dependencies: {summary(str(error))}")
                continue
            if environment.key not in tried:
                if tried:
                    self.note(f"an import fails on {target}; trying the dependencies {environment.note}")
                tried.add(environment.key)
                yield environment
        if not tried:
            raise NotBuilt(target, errors[0])

    def kinds_to_try(self, target: Target) -> list[Dependencies]:
        lists = requirements.short_lists(target.package)
        outgrown = lists and (target.commit or checked_version(target.version) not in lists)
        last: Dependencies = "wide" if outgrown else "dated"
        return ["usual", "recorded", last] if self._recorded(target) else ["usual", last]

    def _recorded(self, target: Target) -> RecordedDependencies | None:
        if target.commit:
            return None
        return self._recorded_of(target.package).get(release_of(checked_version(target.version)))

    def _manifest_path(self, target: Target, recipe: Recipe, kind: Dependencies) -> Path:
        lists = list(requirements.short_lists(target.package).values())
        lists += [[line] for line in requirements.undeclared(target.package, target.version or "0")]
        torch = requirements.TORCH_VERSION, os.environ.get("UV_TORCH_BACKEND")
        beside = {"framework": recipe.framework, "required": recipe.required, "chosen": recipe.chosen}
        beside |= {"as": "declared"} if recipe.as_declared else {}
        contents = self._layers.identity(target), beside, requirements.file_stamps(recipe.chosen)
        unusual = [*self._layers.steering, *(["cpu"] if self._takes_cpu_torch(recipe) else [])]
        if kind == "recorded":
            unusual.append(self._recorded(target))
        key = key_of(*contents, kind, running_python(), lists, torch, *unusual)
        return self.cache.root / "manifests" / f"{key}.json"

    def _takes_cpu_torch(self, recipe: Recipe) -> bool:
        return recipe.cpu_only and self.installer.may_take_cpu_torch

    def _date(self, target: Target, kind: Dependencies) -> str:
        """The last day whose uploads count. Empty where all do."""
        if kind not in ("recorded", "dated"):
            return ""
        released = (target.commit or self.index.find(target.package, target.version)).date
        if kind == "recorded" and (recorded := self._recorded(target)):
            return recorded.date if released else ""  # without upload times, the recorded pins must do
        if not released:
            raise UserError(f"the index does not say when {target} was released")
        return released

    def _obtain_layers(
        self, target: Target, recipe: Recipe, kind: Dependencies, before: str
    ) -> tuple[list[Layer], str]:
        source = target.commit or self.index.find(target.package, target.version)
        python = python_for(source.requires_python)
        release, own, version = None, [], target.version
        if not _is_shared_torch(target):
            python, release = self._layers.release(target, python)
            version = release.facts["version"]
            declared = applicable(release.facts["requires"], python.version)
            widely = kind == "wide" or recipe.as_declared
            own = requirements.dependencies(target.package, version, declared, widely=widely)
        chosen = applicable(recipe.chosen, python.version)
        required = applicable(recipe.required, python.version)
        if not release:
            chosen.append(Requirement(self.index.pin("torch", target.version)))
        framework = [Requirement("jax")] if recipe.framework == "jax" else []
        wanted = requirements.overridden([*own, *required, *framework], chosen)
        binding = _binding(target, recipe, python.version)
        recorded = self._recorded(target) if kind == "recorded" else None
        preferred = recorded.pins if recorded else {}
        if "numpy" in preferred:  # the torch layer brings today's, even to a release that declares none
            wanted.append(Requirement("numpy"))

        def torch_layer(lines: list[str]) -> Layer:
            of_torch = [each for each in binding if name_of(each) == "torch"]
            return self._layers.torch(python, lines, of_torch, self._takes_cpu_torch(recipe))

        torch = None
        if recipe.framework == "torch" or any(name_of(r) == "torch" for r in wanted):
            torch = torch_layer(requirements.torch_requirements(wanted, chosen))
        undated = [name_of(requirement) for requirement in (*required, *chosen)]
        pins = self._resolve(python, target.package, wanted, torch, before, undated, preferred)
        if "torch" in pins and not torch:  # it came in through another package: share it all the same
            torch = torch_layer(requirements.torch_requirements((), ()))
            pins = self._resolve(python, target.package, wanted, torch, before, undated, preferred)
        requirements.refuse_unmet(binding, {**(pins_in(torch) if torch else {}), **pins})
        if torch and not release:
            version = pins_in(torch)["torch"].partition("==")[2]  # with its "+cpu"
        venv = self._layers.dependencies(python, pins, torch)
        return [layer for layer in (torch, venv, release) if layer], version

    def _resolve(
        self,
        python: Python,
        package: str,
        wanted: list[Requirement],
        torch: Layer | None,
        before: str,
        undated: list[str],
        preferred: Pins,
    ) -> Pins:
        """The pins that the torch layer lacks. They go in front of it, so another numpy wins."""
        shared = pins_in(torch) if torch else {}
        wanted = [each for each in wanted if name_of(each) not in ("torch", package)]
        if not wanted:
            return {}
        lines, leave_out = [str(requirement) for requirement in wanted], [package]
        if torch and before:
            leave_out += [name for name in _TORCH_KEEPS if name not in undated or name == "torch"]
        elif torch:
            lines.append(shared["torch"])
        prefer = {**shared, **preferred}.values()
        pins = self._layers.installer_beside(torch).resolve(
            python.path, lines, prefer=prefer, leave_out=leave_out, before=before, undated=undated
        )
        if torch:  # under an override such as torch>=2, uv may name another, which would hide the layer's
            pins.pop("torch", None)
        return {name: pin for name, pin in pins.items() if shared.get(name) != redacted(pin)}


def _make_first_calls() -> None:
    """Loads what the standard library loads on first use, before threads can race for it."""
    sysconfig.get_config_vars()  # finding uv reads these, and in 3.11 a thread can see them half filled
    codecs.lookup("idna")  # for host names


def _is_shared_torch(target: Target) -> bool:
    """A release of torch needs no layer but the one that all share."""
    return target.package == "torch" and not target.commit


def _binding(target: Target, recipe: Recipe, python_version: str) -> list[Requirement]:
    """What a result claims to have run with, so that no override may change it."""
    required, chosen = applicable(recipe.required, python_version), applicable(recipe.chosen, python_version)
    beside = [each for each in requirements.overridden(required, chosen) if name_of(each) != target.package]
    return [*beside, Requirement(f"torch=={target.version}")] if _is_shared_torch(target) else beside


def _sound(layers: list[Layer], target: Target, recipe: Recipe) -> bool:
    by_kind = {layer.kind: layer for layer in layers}
    if "release" in by_kind and not holds(by_kind["release"], target):
        return False
    venv = by_kind["dependencies"]
    pins = {name: pin for layer in layers for name, pin in pins_in(layer).items()}
    binding = _binding(target, recipe, venv.facts["python"])
    return has_python(venv) and not requirements.first_unmet(binding, pins)


def _assemble(cache: Cache, layers: list[Layer], recipe: Recipe, version: str, note: str) -> Environment:
    for layer in layers:
        mark_used(layer)
    folders = {layer.kind: layer.folder for layer in layers}
    paths = (str(folders["release"]),) if "release" in folders else ()
    interpreter = Interpreter(str(folders["dependencies"] / "bin/python"), paths)
    # A venv's own key changes when torch is built again, though its contents need not.
    contents = [
        (layer.facts.get("pins", layer.key), layer.facts.get("stamps"), layer.facts["python"])
        for layer in layers
    ]
    home = folders.get("release") or folders["torch"]
    added = tuple(name_of(requirements.parse_requirement(text)) for text in recipe.chosen)
    built = Built(str(home), str(cache.root), added)
    return Environment(interpreter, version, key_of(contents, version), note, built)
