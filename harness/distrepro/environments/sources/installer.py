"""uv, set up with the user's pip settings as well as its own."""

import copy
import os
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from uv import find_uv_bin

from distrepro.environments import subprocesses
from distrepro.environments.requirements import Pins, local_path, pins_from
from distrepro.environments.sources import uv_settings
from distrepro.environments.sources.pip_settings import pip_settings
from distrepro.errors import UserError

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_CPU_BUILDS = ("torch", "torchvision", "torchaudio")  # the usual builds of these do not mix with CPU ones
LARGE = 200 * 10**6  # bytes
_NEVER = "2999-01-01"


@dataclass(frozen=True)
class Sources:
    """Where packages come from. The addresses may hold credentials."""

    indexes: tuple[str, ...]  # the default index last
    find_links: tuple[str, ...]
    best_of_all: bool = False  # as pip does; uv alone would stop at the first index that has a name
    untouched: bool = False  # the user has named none


class Installer:
    def __init__(self, extra_indexes: Sequence[str] = ()) -> None:
        self.pip = pip_settings()
        self.configuration = uv_settings.Configuration()
        self._extra_indexes = tuple(extra_indexes)

    @cached_property
    def sources(self) -> Sources:
        own, public = self._own_settings, uv_settings.public_index()
        default = next((url for url in own.get("--index-url", []) if url != public), None)
        added = [*self._extra_indexes, *self.pip.get("extra-index-url", "").split()]
        indexes = [*own.get("--extra-index-url", []), *added, default or self.pip.get("index-url", public)]
        if self.pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            indexes = list(self._extra_indexes)
        links = [*own.get("--find-links", []), *self.pip.get("find-links", "").split()]
        found = Sources(_usable(indexes), _usable(links, skip_missing=True), best_of_all=bool(added))
        return replace(found, untouched=not links and [i.rstrip("/") for i in found.indexes] == [public])

    @property
    def may_take_cpu_torch(self) -> bool:
        """The user has not said where packages come from. Only on Linux is the usual build one for CUDA."""
        chosen = os.environ.get("UV_TORCH_BACKEND") or self.configuration.may_set("torch-backend")
        return sys.platform == "linux" and not chosen and self.sources.untouched

    def with_cpu_torch(self) -> Self:
        """As find-links, since uv's `--torch-backend` would take torchdata and others from there too."""
        other = copy.copy(self)
        other.sources = replace(
            self.sources, find_links=tuple(f"{CPU_INDEX}/{name}/" for name in _CPU_BUILDS)
        )
        return other

    def resolve(
        self,
        python: str,
        requirements: Iterable[str],
        *,
        prefer: Iterable[str] = (),
        leave_out: Iterable[str] = (),
        before: str = "",
        undated: Iterable[str] = (),
    ) -> Pins:
        """`before` is a date: later uploads are ignored, but for the packages in `undated`."""
        given = python, list(requirements), list(leave_out), before, list(undated)
        preferred = pins_from(prefer)
        pins = self._compile(preferred.values(), *given)
        # Under a date, uv passes over a preferred version that one of its indexes offers without an upload
        # time, although another has that. Without the preference, it may take that very version.
        met = [pin for name, pin in preferred.items() if pins.get(name, pin) == pin]
        return pins if len(met) == len(preferred) else self._compile(met, *given)

    def _compile(
        self,
        prefer: Iterable[str],
        python: str,
        requirements: Iterable[str],
        leave_out: Iterable[str],
        before: str,
        undated: Iterable[str],
    ) -> Pins:
        with tempfile.TemporaryDirectory(prefix="distrepro-") as scratch:
            pinned, excluded = Path(scratch, "pins.txt"), Path(scratch, "excluded.txt")
            pinned.write_text("\n".join(prefer))  # uv keeps the pins in its output file where it can
            options = ["--python", python, "--output-file", str(pinned), "--no-header", "--no-annotate"]
            if names := "\n".join(leave_out):
                excluded.write_text(names)
                options += ["--excludes", str(excluded)]
            if before:
                options += [f"--exclude-newer={before}"]
                options += [f"--exclude-newer-package={name}={_NEVER}" for name in undated]
            self._pip("compile", "-", *options, stdin="\n".join(requirements))
            lines = [line.removesuffix("\\").rstrip() for line in pinned.read_text().splitlines()]
        if path := next(filter(_is_unstamped, lines), None):
            raise UserError(f"uv gave {path}. In its overrides, give a wheel: 'name @ file:///path/to.whl'.")
        return pins_from(line for line in lines if line[:1].isalnum())

    def download_warning(self, python: str, pins: Iterable[str]) -> str:
        """Empty for a small download. The sizes are the index's, which may give none."""
        options = ["--python", python, "--no-deps"]
        with tempfile.TemporaryDirectory(prefix="distrepro-") as scratch:
            lock = Path(scratch, "pylock.toml")
            self._pip("compile", "-", *options, "--output-file", str(lock), stdin="\n".join(pins))
            packages = tomllib.loads(lock.read_text(encoding="utf-8")).get("packages", [])
        sizes = {}
        for package in packages:
            file = (package.get("wheels") or [package.get("sdist") or package.get("archive", {})])[0]
            if not local_path(file.get("url", "")):
                sizes[package["name"]] = file.get("size")
        known, unknown = sum(filter(None, sizes.values())), [name for name in sizes if sizes[name] is None]
        if any(name.startswith("nvidia-") for name in unknown):
            return "CUDA libraries, usually about 3 GB to download"
        if known < LARGE:
            return ""
        amount = f"{known / 1e9:.1f} GB" if known >= 1e9 else f"{known / 1e6:.0f} MB"
        return f"{'at least ' if unknown else ''}{amount} to download, less what uv has cached"

    def install(
        self,
        python: str,
        pins: Iterable[str],
        target: Path | None = None,
        variables: Mapping[str, str] | None = None,
        refresh: str = "",
    ) -> None:
        """Exactly `pins`."""
        options = ["--python", python]
        options += ["--target", str(target)] if target else []
        # uv would take a wheel rebuilt in a find-links folder for the one that it has cached.
        options += [f"--refresh-package={refresh}"] if refresh else []
        # Not `install --no-deps`, in which an override replaces even an exact pin.
        self._pip("sync", "-", *options, stdin="\n".join(pins), variables=variables)

    def make_venv(self, python: str, folder: Path) -> Path:
        """Gives its site-packages."""
        command = [find_uv_bin(), "venv", "--quiet", "--no-project", "--python", python, str(folder)]
        subprocesses.run(command, uv_settings.variables())
        return next(folder.glob("lib/python*/site-packages"))

    def install_in_venv(self, folder: Path, packages: Path, pins: Iterable[str]) -> None:
        # These settings would have uv sync a folder of the user's, unless it is given another.
        diverted = self.configuration.may_set("target") or self.configuration.may_set("prefix")
        self.install(str(folder / "bin/python"), pins, packages if diverted else None)

    @cached_property
    def _own_settings(self) -> dict[str, list[str]]:
        return uv_settings.addresses(uv_settings.variables())

    def _pip(self, *arguments: str, stdin: str, variables: Mapping[str, str] | None = None) -> None:
        command = [find_uv_bin(), "pip", *arguments, "--quiet", "--color=never"]
        command += [] if self.sources.indexes else ["--no-index"]
        given = {**self._variables(), **(variables or {})}
        if arguments[0] == "sync":  # a constraint is for dependencies, and would bar other releases
            given.pop("UV_CONSTRAINT", None)
        subprocesses.run(command, given, stdin)

    def _variables(self) -> dict[str, str]:
        """Addresses go by variable, since other users of a machine can read a command line."""
        variables = uv_settings.variables()
        own = {url for urls in self._own_settings.values() for url in urls}
        if self.sources.indexes:
            *extra, default = self.sources.indexes
            if default not in own:
                variables["UV_DEFAULT_INDEX"] = default
            if added := [url for url in extra if url not in own]:
                variables["UV_EXTRA_INDEX_URL"] = " ".join(
                    [*variables.get("UV_EXTRA_INDEX_URL", "").split(), *added]
                )
        if links := [link if "://" in link else Path(link).as_uri() for link in self.sources.find_links]:
            variables["UV_FIND_LINKS"] = ",".join(link.replace(",", "%2C") for link in links)
        if self.sources.best_of_all:
            variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        for ours, pips in (("SSL_CERT_FILE", "cert"), ("UV_INSECURE_HOST", "trusted-host")):
            if pips in self.pip:
                variables.setdefault(ours, " ".join(self.pip[pips].splitlines()).strip())
        if "proxy" in self.pip:
            variables.setdefault("ALL_PROXY", self.pip["proxy"])
        return variables


def _is_unstamped(line: str) -> bool:
    """A folder, or a path with no name. An edit there would go unseen."""
    if line.startswith(("-e ", ".", "/", "file:")):
        return True
    path = local_path(line.partition(" @ ")[2].partition(" ")[0] or "://")
    return bool(path and path.is_dir())


def _usable(addresses: Iterable[str], skip_missing: bool = False) -> tuple[str, ...]:
    """Makes folders absolute. pip passes over a find-links folder that is missing; uv would fail."""
    found = [text if "://" in text else os.path.abspath(os.path.expanduser(text)) for text in addresses]
    kept = [text for text in found if "://" in text or not skip_missing or os.path.exists(text)]
    return tuple(reversed(dict.fromkeys(reversed(kept))))
