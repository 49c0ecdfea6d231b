"""uv, set up with the user's pip settings as well as its own."""

import configparser
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from distrepro.environments import subprocesses
from distrepro.errors import UserError

Pins = dict[str, str]  # a package's name, and the requirement line that pins it

_NEVER = "2999-01-01"


def pip_settings() -> dict[str, str]:
    """What `pip install` would use: its files in pip's order, then the PIP_ variables."""
    parser = configparser.RawConfigParser(strict=False)
    for path in _pip_files():
        try:
            parser.read(path, encoding="utf-8")
        except (configparser.Error, UnicodeError):  # the error would quote a line, maybe with a password
            raise UserError(f"pip's configuration file {path} is not valid") from None
    found = [
        item for name in ("global", "install") if parser.has_section(name) for item in parser.items(name)
    ]
    found += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_") and value]
    return {name.lower().replace("_", "-"): value for name, value in found}


def _pip_files() -> list[Path]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    home = Path.home()
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    folders = [*(Path(folder, "pip") for folder in shared), Path("/etc")]
    if not (chosen and os.path.exists(chosen)):
        folders += [home / ".pip", Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip")]
        if sys.platform == "darwin":
            folders.append(home / "Library/Application Support/pip")
    files = [folder / "pip.conf" for folder in (*folders, Path(sys.prefix))]
    return [*files, Path(chosen)] if chosen else files


@dataclass(frozen=True)
class Sources:
    """Where packages come from. The addresses may hold credentials."""

    indexes: tuple[str, ...]  # the default index last
    find_links: tuple[str, ...]
    best_of_all: bool = False  # as pip does; uv alone would stop at the first index that has a name


class Installer:
    def __init__(self, extra_indexes: Sequence[str] = ()) -> None:
        self.pip = pip_settings()
        self._extra_indexes = tuple(extra_indexes)

    @cached_property
    def sources(self) -> Sources:
        own = self._own_settings
        unset = {name: v for name, v in _clean().items() if not name.startswith("UV_") or "CACHE" in name}
        (public,) = _uv_settings({**unset, "UV_NO_CONFIG": "1"})["--index-url"]
        default = next((url for url in own.get("--index-url", []) if url != public), None)
        added = [*self._extra_indexes, *self.pip.get("extra-index-url", "").split()]
        indexes = [*own.get("--extra-index-url", []), *added, default or self.pip.get("index-url", public)]
        if self.pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            indexes = list(self._extra_indexes)
        links = [*own.get("--find-links", []), *self.pip.get("find-links", "").split()]
        return Sources(_usable(indexes), _usable(links, skip_missing=True), best_of_all=bool(added))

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
            lines = [line for line in pinned.read_text().splitlines() if line[:1].isalnum()]
        requirements = [line.removesuffix("\\").strip() for line in lines]
        return {canonicalize_name(Requirement(line).name): line for line in requirements}

    def install(
        self,
        python: str,
        pins: Iterable[str],
        target: Path | None = None,
        variables: Mapping[str, str] | None = None,
        refresh: str = "",
    ) -> None:
        """Exactly `pins`, byte-compiled: without .pyc files, importing torch takes several times as long."""
        options = ["--python", python, "--no-deps", "--compile-bytecode"]
        options += ["--target", str(target)] if target else []
        # uv would take a wheel rebuilt in a find-links folder for the one that it has cached.
        options += [f"--refresh-package={refresh}"] if refresh else []
        self._pip("install", "--requirements", "-", *options, stdin="\n".join(pins), variables=variables)

    def make_venv(self, python: str, folder: Path) -> None:
        subprocesses.run(
            [find_uv_bin(), "venv", "--quiet", "--no-project", "--python", python, folder], _clean()
        )

    @cached_property
    def _own_settings(self) -> dict[str, list[str]]:
        return _uv_settings(_clean())

    def _pip(self, *arguments: str, stdin: str, variables: Mapping[str, str] | None = None) -> None:
        command = [find_uv_bin(), "pip", *arguments, "--quiet", "--color=never"]
        command += [] if self.sources.indexes else ["--no-index"]
        subprocesses.run(command, {**self._variables(), **(variables or {})}, stdin)

    def _variables(self) -> dict[str, str]:
        """Addresses go by variable, since other users of a machine can read a command line."""
        variables = _clean()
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


def _uv_settings(variables: Mapping[str, str]) -> dict[str, list[str]]:
    """uv says which indexes its variables and files name, so they need not be read twice."""
    command = [find_uv_bin(), "pip", "compile", "-", "--no-header", "--python", sys.executable, "--offline"]
    try:
        output = subprocesses.run([*command, "--emit-index-url", "--emit-find-links"], variables)
    except subprocesses.CommandFailed as error:
        raise UserError(f"uv cannot use its settings: {error}") from None
    settings: dict[str, list[str]] = {}
    for line in output.splitlines():
        option, _, value = line.partition(" ")
        settings.setdefault(option, []).append(value)
    return settings


def _clean() -> dict[str, str]:
    """The user's variables, less those that would send an install elsewhere."""
    elsewhere = ("PYTHONPATH", "VIRTUAL_ENV", "UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_REQUIRE_HASHES")
    return {name: value for name, value in os.environ.items() if name not in elsewhere}


def _usable(addresses: Iterable[str], skip_missing: bool = False) -> tuple[str, ...]:
    """Makes folders absolute. pip passes over a find-links folder that is missing; uv would fail."""
    found = [text if "://" in text else os.path.abspath(os.path.expanduser(text)) for text in addresses]
    kept = [text for text in found if "://" in text or not skip_missing or os.path.exists(text)]
    return tuple(reversed(dict.fromkeys(reversed(kept))))
