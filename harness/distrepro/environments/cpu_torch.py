"""Where torch's CPU builds come from, for a user who has not said where packages come from."""

import os
import sys
import threading

from distrepro.environments.index import Index
from distrepro.environments.installer import Installer
from distrepro.errors import UserError
from distrepro.text import redacted

ADDRESS = "https://download.pytorch.org/whl/cpu"
_COMPANIONS = ("torchvision", "torchaudio")  # their usual builds do not import beside a CPU torch


class CpuTorch:
    def __init__(self, installer: Installer, index: Index) -> None:
        self._usual, self._index = installer, index
        self._installer: Installer | None = None
        self._looking = threading.Lock()

    @property
    def applies(self) -> bool:
        """Only on Linux is the usual build one for CUDA."""
        chosen = os.environ.get("UV_TORCH_BACKEND") or self._usual.configuration.may_set("torch-backend")
        return sys.platform == "linux" and not chosen and self._usual.sources.untouched

    def installer(self) -> Installer:
        """It sees these packages' pages as find-links, so that all others come from the usual index."""
        with self._looking:
            if not self._installer:
                if not self._has("torch"):
                    raise UserError(f"{redacted(ADDRESS)} has no torch")
                names = ["torch", *filter(self._has, _COMPANIONS)]
                self._installer = self._usual.with_links(map(_page, names))
            return self._installer

    def _has(self, package: str) -> bool:
        return bool(self._index.listed_at(package, [_page(package)]))


def _page(package: str) -> str:
    return f"{ADDRESS}/{package}/"
