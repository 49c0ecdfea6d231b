"""Lists and prunes what the cache holds."""

from __future__ import annotations

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from distrepro.environments.cache import LAYER_KINDS, Cache, read_record

_DAY = 24 * 60 * 60


@dataclass(frozen=True)
class Entry:
    kind: str
    label: str
    python: str
    folder: Path
    last_used: float

    @property
    def size(self) -> int:
        return _size(self.folder)


def entries(cache: Cache) -> list[Entry]:
    found = [
        Entry(
            layer.kind,
            layer.facts["label"],
            layer.facts["python"],
            layer.folder,
            layer.marker.stat().st_mtime,
        )
        for layer in sorted(
            cache.layers(), key=lambda layer: (LAYER_KINDS.index(layer.kind), layer.facts["label"])
        )
    ]
    for marker in sorted((cache.root / "git").glob("*.json")):
        label = (read_record(marker) or {}).get("label", "")
        found.append(Entry("git", label, "", marker.with_suffix(""), marker.stat().st_mtime))
    return found


def prune(cache: Cache, days: float) -> tuple[int, int]:
    """Removes what was not used for `days`, and what killed builds left. Gives the folders and the bytes.

    Saved results stay: they count again once their environment is rebuilt with the same contents.
    """
    with cache.alone():
        oldest = time.time() - days * _DAY
        kept = {entry.folder for entry in entries(cache) if entry.last_used > oldest}
        folders = [path for kind in (*LAYER_KINDS, "git") for path in (cache.root / kind).glob("*/")]
        doomed = [folder for folder in folders if folder.is_dir() and folder not in kept]
        freed = sum(map(_size, doomed))
        for folder in doomed:
            marker = folder.with_name(f"{folder.name.partition('-')[0]}.json")
            # The marker goes first, so that a kill leaves nothing that looks ready.
            if (read_record(marker) or {}).get("folder", folder.name) == folder.name:
                marker.unlink(missing_ok=True)
            shutil.rmtree(folder)
        return len(doomed), freed


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
