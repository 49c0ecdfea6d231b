"""What distrepro knows of each package. Every module here is named after one, and defines its `PACKAGE`.

Importing them imports no framework. A package without a module gets the defaults.
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# The frameworks and their dependencies would otherwise call model hubs and cloud metadata servers.
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "DECOUPLE_GCLOUD": "TRUE",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
}
# Ranks on gloo hold no lease, and accelerate, DeepSpeed and JAX take any GPU that they see.
WITHOUT_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class WorldConfig:
    """What all the ranks of a world have in common."""

    world_size: int
    framework: str | None = "torch"
    backend: str = "gloo"
    gloo_for_cpu: bool = field(default=False, kw_only=True)  # beside NCCL, which refuses CPU tensors
    devices: int = 1
    record_calls: bool = True
    check_races: bool = False
    launch: int = 0  # how many worlds the same test has had before; their ranks must differ from these

    @property
    def has_torch_group(self) -> bool:
        return self.framework in ("torch", "deepspeed")


@dataclass(frozen=True, kw_only=True)
class RankConfig(WorldConfig):
    """What one rank needs to join its process group."""

    rank: int
    local_rank: int
    host: str
    port: int
    variables: Mapping[str, str]  # those that torchrun would set
    store_path: str | None = None  # where all the ranks are on one machine, torch's store is a file
    listener: int | None = None  # on rank 0, a socket that already listens on the port


@dataclass(frozen=True)
class Package:
    name: str
    framework: str = "torch"  # whose process group it uses, where no case says so
    other_names: Sequence[str] = ()  # on the index, of the same code under other import names

    # How it starts on ranks.
    modules: Sequence[str] = ()  # its import names, where they differ from its own
    variables: Mapping[str, str] = field(default_factory=dict)
    cpu_variables: Mapping[str, str] = field(default_factory=dict)
    preload: Sequence[str] = ()  # slow imports, for the zygote to do before it forks
    start: Callable[[], None] | None = None  # called once the group is ready
    before_script: Callable[[], None] | None = None  # called in place of `start` for a script

    # What it needs.
    extra: Sequence[str] = ()  # what `pip install distrepro[NAME]` installs
    undeclared: Mapping[str, str] = field(default_factory=dict)  # a requirement, by the releases that need it
    build_variables: Mapping[str, str] = field(default_factory=dict)
    # By release, a comma-separated list that replaces the declared dependencies. It is for a package that
    # declares gigabytes that no case uses (libtpu, cuDNN), or leaves out what it imports.
    short_requirements: Mapping[str, str] = field(default_factory=dict)
    seldom_imported: Sequence[str] = ()  # patterns of large folders that are not worth byte-compiling

    # What the nightly run tries.
    repository: str = ""
    nightly_index: str = ""  # in place of a repository, for a package that is too slow to build
    built_with: Sequence[str] = ()  # packages whose nightly builds must be installed with its own
    nightly_on_gpus: bool = False

    def variables_for(self, backend: str) -> dict[str, str]:
        on_cpu = {**WITHOUT_GPUS, **self.cpu_variables} if backend == "gloo" else {}
        return {**_OFFLINE, **self.variables, **on_cpu}


def package(name: str) -> Package:
    module = f"{__name__}.{name.replace('-', '_').replace('.', '_')}"
    return importlib.import_module(module).PACKAGE if importlib.util.find_spec(module) else Package(name)


def known_packages() -> list[Package]:
    return [package(module.name) for module in pkgutil.iter_modules(__path__)]


def join(config: RankConfig) -> None:
    """The modules of the frameworks that a world can have also define `join` and `device`."""
    if config.framework:
        importlib.import_module(f"{__name__}.{config.framework}").join(config)


def device(config: RankConfig) -> Any:
    return importlib.import_module(f"{__name__}.{config.framework or 'torch'}").device(config)


def wait_for_device(config: RankConfig) -> None:
    """GPU work is asynchronous: a rank has passed only once its last kernel has."""
    if config.backend == "nccl":
        importlib.import_module("torch").cuda.synchronize()
