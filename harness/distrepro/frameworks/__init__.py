"""What distrepro knows of each package, and how ranks start it. Importing this imports no framework."""

import importlib
from typing import Any

from distrepro.frameworks.records import PACKAGES, Package
from distrepro.world_config import RankConfig


def package(name: str) -> Package:
    """One without a record gets the defaults."""
    return next((each for each in PACKAGES if each.name == name), Package(name))


def join(config: RankConfig) -> None:
    """Each framework that a world can have has a module here, which defines `join` and `device`."""
    if config.framework:
        importlib.import_module(f"{__name__}.{config.framework}").join(config)


def device(config: RankConfig) -> Any:
    return importlib.import_module(f"{__name__}.{config.framework or 'torch'}").device(config)


def wait_for_device(config: RankConfig) -> None:
    """GPU work is asynchronous: a rank has passed only once its last kernel has."""
    if config.backend == "nccl":
        importlib.import_module("torch").cuda.synchronize()
