"""Reads the user's pip settings, which uv ignores."""

import configparser
import os
import sys
from pathlib import Path

from distrepro.errors import UserError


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
