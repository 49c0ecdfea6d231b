"""Gives a release or a commit an environment of three layers, each built once.

torch is shared by all. The other dependencies are a small venv, shared by the releases that resolve to
the same pins. The release itself is a folder that goes in front of both.
"""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement
from packaging.version import Version

from distrepro.environments import requirements
from distrepro.environments.cache import Cache, Layer, key_of, mark_used, read_json
from distrepro.environments.index import Index, Listed
from distrepro.environments.installer import Installer, Pins
from distrepro.environments.pythons import Python, python_for, running_python
from distrepro.environments.repository import Commit
from distrepro.environments.requirements import name_of
from distrepro.environments.subprocesses import CommandFailed
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.ranks.interpreter import Interpreter
from distrepro.text import redacted

# Today's dependencies; all that a release declares, where a short list came first; those of its day.
Dependencies = Literal["usual", "wide", "dated"]

_TORCH_KEEPS = ("torch", "sympy", "typing-extensions")  # today's torch does not import with old ones
_NEEDS_PYTHON = re.compile(r"does\s+not\s+satisfy\s+Python\s*([<>=!~][^\s]*(?:,\s*[<>=!~][^\s,]*)*)")


@dataclass(frozen=True)
class Target:
    """A release of a package, or a commit."""

    package: str
    version: str = ""
    commit: Commit | None = None

    def __str__(self) -> str:
        return f"{self.package} {self.commit.hash[:10] if self.commit else self.version}"


@dataclass(frozen=True)
class Recipe:
    """What goes beside a target."""

    framework: str = "torch"
    required: tuple[str, ...] = ()  # by the cases
    chosen: tuple[str, ...] = ()  # by the user; these win over what the release declares
    cpu_only: bool = False  # no rank will use a GPU, so torch's CPU build will do


@dataclass(frozen=True)
class Environment:
    interpreter: Interpreter
    version: str  # as installed
    key: str  # equal for equal contents
    note: str = ""  # how its dependencies were chosen, if not in the usual way
    home: str = ""  # the folder of the layer that holds the package under test


class Environments:
    """Safe to use from several threads and processes at once. A failed build raises UserError."""

    def __init__(
        self, extra_indexes: Sequence[str] = (), note: Callable[[str], None] = lambda _: None
    ) -> None:
        self.cache = Cache()
        self.installer = Installer(extra_indexes)
        self.index = Index(self.installer)
        self.extra_indexes = tuple(extra_indexes)
        self.note = note

    def built(self, target: Target, recipe: Recipe, kind: Dependencies = "usual") -> Environment | None:
        """The environment if it is ready. Needs neither the resolver nor the network."""
        manifest = read_json(self._manifest_path(target, recipe, kind)) or {}
        layers = [layer for name, key in manifest.get("layers", ()) if (layer := self.cache.find(name, key))]
        if not layers or [layer.folder.name for layer in layers] != manifest["folders"]:
            return None
        environment = _assemble(layers, manifest["version"], manifest["note"])
        return environment if os.path.exists(environment.interpreter.python) else None

    def build(self, target: Target, recipe: Recipe, kind: Dependencies = "usual") -> Environment:
        if ready := self.built(target, recipe, kind):
            return ready
        before = self._date(target) if kind == "dated" else ""
        layers, version = self._layers(target, recipe, kind, before)
        note = {"usual": "", "wide": "as declared", "dated": f"as of {before}"}[kind]
        manifest = {
            "layers": [(layer.kind, layer.key) for layer in layers],
            "folders": [layer.folder.name for layer in layers],
            "version": version,
            "note": note,
        }
        write_atomically(self._manifest_path(target, recipe, kind), json.dumps(manifest))
        return _assemble(layers, version, note)

    def fallback(self, target: Target) -> Dependencies:
        """What to try where the target does not install or import with its usual dependencies."""
        lists = requirements.short_lists(target.package)
        outgrown = lists and (target.commit or Version(target.version) not in lists)
        return "wide" if outgrown else "dated"

    def _manifest_path(self, target: Target, recipe: Recipe, kind: Dependencies) -> Path:
        lists = list(requirements.short_lists(target.package).values())
        lists += [[line] for line in requirements.undeclared(target.package, target.version or "0")]
        torch = requirements.TORCH_VERSION, os.environ.get("UV_TORCH_BACKEND")
        beside = {"framework": recipe.framework, "required": recipe.required, "chosen": recipe.chosen}
        contents = self._identity(target), beside, requirements.file_stamps(recipe.chosen)
        key = key_of(*contents, kind, running_python(), lists, torch)
        return self.cache.root / "manifests" / f"{key}.json"

    def _identity(self, target: Target) -> list[object]:
        if target.commit:
            return [target.package, target.commit.hash]
        return self.index.identity(target.package, target.version)

    def _listed(self, target: Target) -> Listed:
        for release in self.index.releases(target.package):
            if release.version == Version(target.version):
                return release
        raise UserError(f"the index has no {target}")

    def _date(self, target: Target) -> str:
        if date := target.commit.date if target.commit else self._listed(target).date:
            return date
        raise UserError(f"the index does not say when {target} was released")

    def _layers(
        self, target: Target, recipe: Recipe, kind: Dependencies, before: str
    ) -> tuple[list[Layer], str]:
        python = python_for((target.commit or self._listed(target)).requires_python)
        chosen = _applicable(recipe.chosen, python)
        release, own, version = None, [], target.version
        if target.package == "torch" and not target.commit:  # the shared layer is the release
            chosen.append(Requirement(f"torch=={target.version}"))
        else:
            python, release = self._release(target, python)
            version, declared = release.facts["version"], _applicable(release.facts["requires"], python)
            own = requirements.dependencies(target.package, version, declared, widely=kind == "wide")
        required = _applicable(recipe.required, python)
        framework = [Requirement("jax")] if recipe.framework == "jax" else []
        wanted = requirements.overridden([*own, *required, *framework], chosen)
        torch = None
        if recipe.framework == "torch" or any(name_of(r) == "torch" for r in wanted):
            torch = self._torch(python, requirements.torch_requirements(wanted, chosen))
        undated = [name_of(requirement) for requirement in (*required, *chosen)]
        pins = self._resolve(python, target.package, wanted, torch, before, undated)
        if "torch" in pins and not torch:  # it came in through another package: share it all the same
            torch = self._torch(python, requirements.torch_requirements((), ()))
            pins = self._resolve(python, target.package, wanted, torch, before, undated)
        if torch and not release:
            version = torch.facts["pins"]["torch"].partition("==")[2]  # with its "+cpu"
        venv = self._venv(python, pins, torch)
        return [layer for layer in (torch, venv, release) if layer], version

    def _release(self, target: Target, python: Python) -> tuple[Python, Layer]:
        try:
            return python, self._release_on(target, python)
        except CommandFailed as error:
            # A setup.py or a find-links folder tells which Python it needs only when it is installed.
            if not (needed := _NEEDS_PYTHON.search(str(error))) or python_for(needed[1]) == python:
                raise
        return python_for(needed[1]), self._release_on(target, python_for(needed[1]))

    def _release_on(self, target: Target, python: Python) -> Layer:
        def build(folder: Path) -> dict[str, Any]:
            self.note(f"installing {target}")
            with tempfile.TemporaryDirectory(prefix="distrepro-") as scratch:
                pin = f"{target.package}=={target.version}"
                if target.commit:
                    target.commit.check_out(Path(scratch, "source"))
                    pin = f"{target.package} @ {Path(scratch, 'source').as_uri()}"
                variables = requirements.build_variables(target.package)
                self.installer.install(python.path, [pin], folder, variables, refresh=target.package)
            for installed in metadata.distributions(name=target.package, path=[str(folder)]):
                facts = {"version": installed.version, "requires": installed.requires or []}
                return {"label": str(target), "python": python.version, **facts}
            raise UserError(f"installing {target} gave no package of that name")

        return self.cache.obtain("release", key_of(self._identity(target), python), build)

    def _torch(self, python: Python, lines: list[str]) -> Layer:
        stamps = requirements.file_stamps(lines)

        def build(folder: Path) -> dict[str, Any]:
            pins = self.installer.resolve(python.path, [*lines, "numpy"])
            label = redacted(pins["torch"]).replace("==", " ")
            self.note(f"installing {label} for Python {python.version}, once for all releases")
            self.installer.install(python.path, pins.values(), folder)
            stored = {name: redacted(pin) for name, pin in pins.items()}
            return {"label": label, "python": python.version, "pins": stored, "stamps": stamps or None}

        key = key_of(python, lines, os.environ.get("UV_TORCH_BACKEND"), *stamps)
        return self.cache.obtain("torch", key, build)

    def _resolve(
        self,
        python: Python,
        package: str,
        wanted: list[Requirement],
        torch: Layer | None,
        before: str,
        undated: list[str],
    ) -> Pins:
        """The pins that the torch layer lacks. They go in front of it, so another numpy wins."""
        shared: Pins = torch.facts["pins"] if torch else {}
        wanted = [each for each in wanted if name_of(each) not in ("torch", package)]
        if not wanted:
            return {}
        lines, leave_out = [str(requirement) for requirement in wanted], [package]
        if torch and before:
            leave_out += [name for name in _TORCH_KEEPS if name not in undated or name == "torch"]
        elif torch:
            lines.append(shared["torch"])
        pins = self.installer.resolve(
            python.path, lines, prefer=shared.values(), leave_out=leave_out, before=before, undated=undated
        )
        return {name: pin for name, pin in pins.items() if shared.get(name) != redacted(pin)}

    def _venv(self, python: Python, pins: Pins, torch: Layer | None) -> Layer:
        stamps = requirements.file_stamps(pins.values())

        def build(folder: Path) -> dict[str, Any]:
            self.installer.make_venv(python.path, folder)
            if pins:
                self.note(f"installing {len(pins)} dependencies")
                self.installer.install(str(folder / "bin/python"), pins.values())
            if torch:
                packages = next(folder.glob("lib/python*/site-packages"))
                # addsitedir, since torch's dependencies have .pth files of their own.
                line = f"import site; site.addsitedir({str(torch.folder)!a})\n"
                (packages / "distrepro-torch.pth").write_text(line)
            label, stored = ", ".join(pins) or "none", [redacted(pin) for pin in pins.values()]
            return {"label": label, "python": python.version, "pins": stored, "stamps": stamps or None}

        return self.cache.obtain("dependencies", key_of(python, pins, torch and torch.folder, *stamps), build)


def interpreter_for(package: str, version: str, chosen: Iterable[str] = ()) -> Interpreter:
    """The interpreter of one release, with `chosen` beside it. Built on first use."""
    name = requirements.package_name(package)
    recipe = Recipe(requirements.framework_of(name), chosen=tuple(chosen))
    return Environments().build(Target(name, version), recipe).interpreter


def _applicable(lines: Iterable[str], python: Python) -> list[Requirement]:
    minor = ".".join(python.version.split(".")[:2])
    facts = {"extra": "", "python_version": minor, "python_full_version": python.version}
    parsed = [requirements.parse_requirement(line) for line in lines]
    return [each for each in parsed if not each.marker or each.marker.evaluate(facts)]


def _assemble(layers: list[Layer], version: str, note: str) -> Environment:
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
    return Environment(interpreter, version, key_of(contents), note, str(home))
