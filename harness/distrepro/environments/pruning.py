"""Removes from the cache what is no longer used."""

import shutil
import time

from distrepro.environments.cache import KINDS, Cache, read_json, size_of

_DAY = 24 * 60 * 60


def prune(cache: Cache, days: float) -> tuple[int, int]:
    """Removes what was not used for `days`, and what killed builds left. Gives the folders and the bytes.

    Saved results stay: they count again once their environment is rebuilt with the same contents.
    """
    with cache.alone():
        oldest = time.time() - days * _DAY
        kept = {layer.folder for layer in cache.layers() if layer.last_used > oldest}
        folders = [path for kind in KINDS for path in (cache.root / kind).glob("*/")]
        doomed = [folder for folder in folders if folder.is_dir() and folder not in kept]
        freed = sum(map(size_of, doomed))
        for folder in doomed:
            marker = folder.with_name(f"{folder.name.partition('-')[0]}.json")
            # The marker goes first, so that a kill leaves nothing that looks ready.
            if (read_json(marker) or {}).get("folder", folder.name) == folder.name:
                marker.unlink(missing_ok=True)
            shutil.rmtree(folder)
        return len(doomed), freed
