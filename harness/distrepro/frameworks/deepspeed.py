"""How DeepSpeed starts on a rank."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from distrepro.frameworks import Package, RankConfig
from distrepro.frameworks import torch as torch_framework

# On CPU these compile shared-memory collectives as a backend starts, which works without them. That takes
# minutes, and a killed build leaves a lock that blocks the next run.
_OP_BUILDERS = {"deepspeed.comm.torch": "build_shm_op", "deepspeed.comm.ccl": "build_ccl_op"}


def join(config: RankConfig) -> None:
    torch_framework.join(config)
    os.environ.setdefault("LOCAL_SIZE", config.variables["LOCAL_WORLD_SIZE"])
    start()


def device(config: RankConfig) -> Any:
    return torch_framework.device(config)


def start() -> None:
    """Join the process group that is there already, without compiling anything."""
    import deepspeed
    import torch.distributed

    for backend in _OP_BUILDERS.keys() & sys.modules.keys():
        _skip_op_build(sys.modules[backend])
    # DeepSpeed's own launcher sets this. Without it the CPU accelerator runs numactl, which may be missing.
    os.environ.setdefault("LOCAL_SIZE", str(torch.distributed.get_world_size()))
    # MPI discovery would take the host's outward address as the master's.
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)


def before_script() -> None:
    """Spare a script the build too. It imports DeepSpeed itself, perhaps after setting variables."""
    sys.meta_path.insert(0, _BackendFinder())
    os.environ.setdefault("LOCAL_SIZE", os.environ["WORLD_SIZE"])


def _skip_op_build(backend: ModuleType) -> None:
    setattr(backend, _OP_BUILDERS[backend.__name__], lambda: None)


class _BackendLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _skip_op_build(module)


class _BackendFinder:
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _OP_BUILDERS else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _BackendLoader(name, spec.loader.path)
        return spec


PACKAGE = Package(
    "deepspeed",
    cpu_variables={"DS_ACCELERATOR": "cpu"},
    preload=[  # what building an engine imports; some are only in later releases
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "deepspeed.module_inject.auto_ep_config",
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.runtime.quantization.config",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ],
    start=start,
    before_script=before_script,
    extra=["deepspeed"],
    undeclared={"": "setuptools"},
    build_variables={"DS_BUILD_OPS": "0"},
    repository="https://github.com/deepspeedai/DeepSpeed",
    nightly_on_gpus=True,
)
