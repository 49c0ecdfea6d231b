"""Says how much an install will download, where that is a lot."""

from collections.abc import Iterable
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.tags import Tag, compatible_tags, cpython_tags, parse_tag, platform_tags

from distrepro.environments.pythons import Python
from distrepro.environments.requirements import local_path
from distrepro.environments.sources.installer import Installer

LARGE = 200 * 10**6  # bytes


@cache
def platforms() -> list[str]:
    return list(platform_tags())


def warning(installer: Installer, python: Python, pins: Iterable[str]) -> str:
    """Empty for a small download. The sizes are the index's, which may give none."""
    version = tuple(map(int, python.version.split(".")[:2]))
    abi = f"cp{version[0]}{version[1]}"
    tags = {*cpython_tags(version, [abi], platforms()), *compatible_tags(version, abi, platforms())}
    files = {each["name"]: _file_for(each, tags) for each in installer.locked(python.path, pins)}
    sizes = {name: file.get("size") for name, file in files.items() if not local_path(file.get("url", ""))}
    known, unknown = sum(filter(None, sizes.values())), [name for name in sizes if sizes[name] is None]
    if any(name.startswith("nvidia-") for name in unknown):
        return "CUDA libraries, usually about 3 GB to download"
    if known < LARGE:
        return ""
    amount = f"{known / 1e9:.1f} GB" if known >= 1e9 else f"{known / 1e6:.0f} MB"
    return f"{'at least ' if unknown else ''}{amount} to download, less what uv has cached"


def _file_for(package: dict[str, Any], tags: set[Tag]) -> dict[str, Any]:
    """Older releases of uv list every platform's wheels."""
    for wheel in package.get("wheels", ()):
        name = wheel.get("name") or unquote(urlsplit(wheel.get("url") or wheel["path"]).path)
        if parse_tag("-".join(name.removesuffix(".whl").split("-")[-3:])) & tags:
            return dict(wheel)
    return dict(package.get("sdist") or package.get("archive", {}))
