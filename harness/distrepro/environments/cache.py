"""The cache folder, and the layers in it from which environments are put together."""

import fcntl
import hashlib
import json
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from distrepro.errors import UserError
from distrepro.files import write_atomically

KINDS = ("torch", "dependencies", "release", "git")  # a repository's copy is listed and pruned as a layer


def cache_folder() -> Path:
    if chosen := os.environ.get("DISTREPRO_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "distrepro"


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any] | None:
    """A missing or damaged file is simply made again."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) else None


@dataclass(frozen=True)
class Layer:
    kind: str
    key: str
    folder: Path
    facts: dict[str, Any]  # what its builder returned; always has a "label"

    @property
    def marker(self) -> Path:
        return self.folder.with_name(f"{self.key}.json")

    @property
    def last_used(self) -> float:
        return self.marker.stat().st_mtime


class Cache:
    """A layer is ready once its marker exists, and the marker is written last, whole or not at all."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or cache_folder()
        self._failures: dict[tuple[str, str], UserError] = {}
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            self._users = os.open(self.root / "in-use.lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(
                f"cannot use the cache folder {self.root}: {error.strerror}. Set DISTREPRO_CACHE_DIR."
            ) from error
        weakref.finalize(self, os.close, self._users)
        fcntl.flock(self._users, fcntl.LOCK_SH)  # shared by all runs; filelock has only exclusive locks

    def find(self, kind: str, key: str) -> Layer | None:
        facts = read_json(self.root / kind / f"{key}.json") or {}
        folder = self.root / kind / str(facts.get("folder", key))
        return Layer(kind, key, folder, facts) if "label" in facts and folder.is_dir() else None

    def obtain(
        self,
        kind: str,
        key: str,
        build: Callable[[Path], dict[str, Any]],
        sound: Callable[[Layer], bool] = lambda _: True,
    ) -> Layer:
        """The layer, built by whoever asks first while the others wait. An unsound one is replaced."""

        def usable() -> Layer | None:
            return layer if (layer := self.find(kind, key)) and sound(layer) else None

        if layer := usable():
            return layer
        try:
            with self.locked(kind, key):
                if failure := self._failures.get((kind, key)):  # many releases may wait for the same layer
                    raise failure
                try:
                    return usable() or self._build(kind, key, build)
                except UserError as error:
                    self._failures[kind, key] = error
                    raise
        except OSError as error:  # a full disk then fails one build, and the run keeps its other results
            raise UserError(f"cannot build in the cache folder {self.root}: {error}") from error

    @contextmanager
    def locked(self, kind: str, key: str) -> Iterator[None]:
        (self.root / kind).mkdir(exist_ok=True)
        with FileLock(self.root / kind / f"{key}.lock"):
            yield

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Refuses while another run uses the cache, and keeps new ones waiting."""
        try:
            fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another distrepro is using {self.root}; try again when it has ended") from None
        else:
            yield
        finally:
            fcntl.flock(self._users, fcntl.LOCK_SH)

    def layers(self) -> list[Layer]:
        found = [self.find(kind, path.stem) for kind in KINDS for path in (self.root / kind).glob("*.json")]
        return sorted(filter(None, found), key=lambda layer: (KINDS.index(layer.kind), layer.facts["label"]))

    def prune(self, days: float) -> tuple[int, int]:
        """Removes what was unused for `days`, and what killed builds left. Gives the folders and bytes.

        Saved results stay: they count again once their environment is rebuilt with the same contents.
        """
        with self._alone():
            oldest = time.time() - days * 24 * 60 * 60
            kept = {layer.folder for layer in self.layers() if layer.last_used > oldest}
            folders = [path for kind in KINDS for path in (self.root / kind).glob("*/")]
            doomed = [folder for folder in folders if folder.is_dir() and folder not in kept]
            freed = sum(map(size_of, doomed))
            for folder in doomed:
                marker = folder.with_name(f"{folder.name.partition('-')[0]}.json")
                # The marker goes first, so that a kill leaves nothing that looks ready.
                if (read_json(marker) or {}).get("folder", folder.name) == folder.name:
                    marker.unlink(missing_ok=True)
                shutil.rmtree(folder)
            return len(doomed), freed

    def _build(self, kind: str, key: str, build: Callable[[Path], dict[str, Any]]) -> Layer:
        (self.root / kind / f"{key}.json").unlink(missing_ok=True)
        for leftover in (self.root / kind).glob(f"{key}-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        # A new name each time: the installer of a killed run may still be writing to the old one.
        folder = self.root / kind / f"{key}-{secrets.token_hex(3)}"
        folder.mkdir()
        try:
            layer = Layer(kind, key, folder, {**build(folder), "folder": folder.name})
            write_atomically(layer.marker, json.dumps(layer.facts))
        except BaseException:
            (self.root / kind / f"{key}.json").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return layer


def mark_used(layer: Layer) -> None:
    with suppress(OSError):
        os.utime(layer.marker)


def size_of(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
