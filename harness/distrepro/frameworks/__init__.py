"""How each framework starts on a rank. Importing these modules imports no framework.

A module is named after its package. It may define ENVIRONMENT and CPU_ENVIRONMENT (variables for its
cases), MODULES (import names), PRELOAD (imports worth doing before the fork), and `start()`, which a
rank calls once its group is ready; or `before_script()`, in its place for a script. torch and JAX, which
make the group, define `join` and `device`.
"""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Place:
    """One rank's place in its group."""

    framework: str | None
    backend: str
    rank: int
    world_size: int
    local_rank: int
    devices: int
    host: str
    port: int
    store_path: str | None = None  # where all the ranks are on one machine, torch's store is a file
    listener: int | None = None  # on rank 0, a socket that already listens on the port


def join(place: Place) -> None:
    if place.framework:
        importlib.import_module(f"{__name__}.{place.framework}").join(place)


def device(place: Place) -> Any:
    return importlib.import_module(f"{__name__}.{place.framework or 'torch'}").device(place)


def wait_for_device(place: Place) -> None:
    """GPU work is asynchronous: a rank has passed only once its last kernel has."""
    if place.backend == "nccl":
        importlib.import_module("torch").cuda.synchronize()


def setting(package: str, name: str, default: Any) -> Any:
    """What the package's module defines under `name`, if it has a module."""
    module = f"{__name__}.{package.replace('-', '_').replace('.', '_')}"
    found = importlib.util.find_spec(module)
    return getattr(importlib.import_module(module), name, default) if found else default
