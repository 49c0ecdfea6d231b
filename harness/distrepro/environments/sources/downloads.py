"""Says how much an install will download, where that is a lot."""

from collections.abc import Iterable

from distrepro.environments.pythons import Python
from distrepro.environments.requirements import local_path
from distrepro.environments.sources.installer import Installer

LARGE = 200 * 10**6  # bytes


def warning(installer: Installer, python: Python, pins: Iterable[str]) -> str:
    """Empty for a small download. The sizes are the index's, which may give none."""
    files = installer.files_for(python.path, pins)
    sizes = {name: file.get("size") for name, file in files.items() if not local_path(file.get("url", ""))}
    known, unknown = sum(filter(None, sizes.values())), [name for name in sizes if sizes[name] is None]
    if any(name.startswith("nvidia-") for name in unknown):
        return "CUDA libraries, usually about 3 GB to download"
    if known < LARGE:
        return ""
    amount = f"{known / 1e9:.1f} GB" if known >= 1e9 else f"{known / 1e6:.0f} MB"
    return f"{'at least ' if unknown else ''}{amount} to download, less what uv has cached"
