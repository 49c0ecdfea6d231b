"""Builds each kind of layer, and tells whether one holds what it was built for."""

import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from distrepro.environments import requirements
from distrepro.environments.cache import Cache, Layer, key_of, read_json
from distrepro.environments.pythons import Python, python_for, suits
from distrepro.environments.requirements import Pins
from distrepro.environments.sources.index import Index
from distrepro.environments.sources.installer import Installer
from distrepro.environments.subprocesses import CommandFailed, CommandStopped, summary
from distrepro.environments.targets import Target
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.text import redacted
from distrepro.versions import checked_version

_NEEDS_PYTHON = re.compile(r"does\s+not\s+satisfy\s+Python\s*([<>=!~][^\s]*(?:,\s*[<>=!~][^\s,]*)*)")
_CHECKOUT = re.compile(r"/distrepro-\w+/source$")


class Layers:
    def __init__(self, cache: Cache, installer: Installer, index: Index, note: Callable[[str], None]) -> None:
        self._cache, self._installer, self._index, self._note = cache, installer, index, note
        self.steering = installer.configuration.steering()
        self._note_once = functools.cache(note)

    def identity(self, target: Target) -> list[object]:
        if target.commit:
            return [target.package, target.commit.hash]
        return self._index.identity(target.package, target.version)

    def release(self, target: Target, python: Python) -> tuple[Python, Layer]:
        """On another Python where this one turns out not to suit, which is then remembered."""
        # A setup.py or a find-links folder tells which Python it needs only when it is installed.
        learnt = self._cache.root / "manifests" / f"{key_of(self.identity(target), 'python')}.json"
        if not (needed := (read_json(learnt) or {}).get("requires_python", "")):
            try:
                layer = self._release_on(target, python)
            except CommandFailed as error:
                needed = found[1] if (found := _NEEDS_PYTHON.search(str(error))) else ""
                if suits(python, needed):
                    raise
            else:
                needed = str(_installed(target, layer.folder).metadata.json.get("requires_python", ""))
                if suits(python, needed):
                    return python, layer
            write_atomically(learnt, json.dumps({"requires_python": needed}))
        return python_for(needed), self._release_on(target, python_for(needed))

    def torch(self, python: Python, lines: list[str], binding: Sequence[Requirement], cpu: bool) -> Layer:
        """`binding` is what no override may change. With `cpu`, the CPU build where there is one."""
        if cpu and not any(requirements.parse_requirement(line).url for line in lines):
            try:
                return self._torch(python, lines, binding, cpu=True)
            except CommandStopped:
                raise
            except UserError as error:
                reason = summary(str(error))
                self._note_once(f"cannot get torch's CPU build, so the usual one is taken: {reason}")
        return self._torch(python, lines, binding, cpu=False)

    def installer_beside(self, torch: Layer | None) -> Installer:
        """One that can find this layer's torch, and the packages that must match it."""
        return self._installer.with_cpu_torch() if torch and torch.facts.get("cpu") else self._installer

    def dependencies(self, python: Python, pins: Pins, torch: Layer | None) -> Layer:
        stamps = requirements.file_stamps(pins.values())

        def build(folder: Path) -> dict[str, Any]:
            packages = self._installer.make_venv(python.path, folder)
            if pins:
                installer = self.installer_beside(torch)
                self._announce(f"installing {len(pins)} dependencies", installer, python, pins)
                installer.install_in_venv(folder, packages, pins.values())
            if torch:
                # addsitedir, since torch's dependencies have .pth files of their own.
                line = f"import site; site.addsitedir({str(torch.folder)!a})\n"
                (packages / "distrepro-torch.pth").write_text(line)
            label, stored = ", ".join(pins) or "none", [redacted(pin) for pin in pins.values()]
            return {"label": label, "python": python.version, "pins": stored, "stamps": stamps or None}

        key = key_of(python, pins, torch and torch.folder, *stamps)
        return self._cache.obtain("dependencies", key, build, has_python)

    def _release_on(self, target: Target, python: Python) -> Layer:
        def build(folder: Path) -> dict[str, Any]:
            self._note(f"installing {target}")
            with tempfile.TemporaryDirectory(prefix="distrepro-") as scratch:
                if target.commit:
                    target.commit.check_out(Path(scratch, "source"))
                    pin = f"{target.package} @ {Path(scratch, 'source').as_uri()}"
                else:
                    pin = self._index.pin(target.package, target.version)
                variables = requirements.build_variables(target.package)
                self._installer.install(python.path, [pin], folder, variables, refresh=target.package)
            installed = _installed(target, folder)
            if not _is(target, installed):
                raise UserError(f"uv installed other code in its place, of version {installed.version}")
            facts = {"version": installed.version, "requires": installed.requires or []}
            return {"label": str(target), "python": python.version, **facts}

        key = key_of(self.identity(target), python)
        return self._cache.obtain("release", key, build, lambda layer: holds(layer, target))

    def _torch(self, python: Python, lines: list[str], binding: Sequence[Requirement], cpu: bool) -> Layer:
        stamps = requirements.file_stamps(lines)

        def build(folder: Path) -> dict[str, Any]:
            installer = self._installer.with_cpu_torch() if cpu else self._installer
            pins = installer.resolve(python.path, [*lines, "numpy"])
            requirements.refuse_unmet([Requirement("torch"), *binding], pins)
            label = redacted(pins["torch"]).replace("==", " ")
            if cpu and "+cpu" not in label:
                raise UserError(f"there is none of {label} for this machine and Python {python.version}")
            text = f"installing {label} for Python {python.version}, once for all releases"
            self._announce(text, installer, python, pins)
            installer.install(python.path, pins.values(), folder)
            facts = {"pins": {name: redacted(pin) for name, pin in pins.items()}, "stamps": stamps or None}
            return {"label": label, "python": python.version, "cpu": cpu, **facts}

        def sound(layer: Layer) -> bool:
            asked = [] if self.steering else requirements.applicable(lines, python.version)
            return not requirements.first_unmet(asked, pins_in(layer))

        unusual = [*self.steering, *(["cpu"] if cpu else [])]
        key = key_of(python, lines, os.environ.get("UV_TORCH_BACKEND"), *stamps, *unusual)
        return self._cache.obtain("torch", key, build, sound)

    def _announce(self, text: str, installer: Installer, python: Python, pins: Pins) -> None:
        large = installer.download_warning(python.path, pins.values())
        self._note(f"{text}: {large}" if large else text)


def holds(layer: Layer, target: Target) -> bool:
    """Whether a release layer has the very release or commit."""
    try:
        return _is(target, _installed(target, layer.folder))
    except UserError:  # it has nothing of that name
        return False


def has_python(layer: Layer) -> bool:
    return (layer.folder / "bin/python").exists()


def pins_in(layer: Layer) -> Pins:
    pins = layer.facts.get("pins", {})
    return pins if isinstance(pins, dict) else requirements.pins_from(pins)


def _installed(target: Target, folder: Path) -> metadata.Distribution:
    for installed in metadata.distributions(name=target.package, path=[str(folder)]):
        return installed
    raise UserError(f"installing {target} gave no package of that name")


def _is(target: Target, installed: metadata.Distribution) -> bool:
    """An installer records where a package came from, unless that was an index or find-links."""
    origin = json.loads(installed.read_text("direct_url.json") or "{}").get("url", "")
    if target.commit:
        return bool(_CHECKOUT.search(origin))
    exactly = SpecifierSet(f"=={checked_version(target.version)}")
    return not origin and exactly.contains(checked_version(installed.version), prereleases=True)
