"""How DeepSpeed starts on a rank."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from distrepro.frameworks import torch as torch_framework
from distrepro.world_config import RankConfig

# On CPU these compile shared-memory collectives as a backend starts, which works without them. That takes
# minutes, and a killed build leaves a lock that blocks the next run.
_OP_BUILDERS = {"deepspeed.comm.torch": "build_shm_op", "deepspeed.comm.ccl": "build_ccl_op"}

device = torch_framework.device
WhenImported = Callable[[str, Callable[[Any], None]], None]  # calls an action with a module, once it loads


def join(config: RankConfig) -> None:
    torch_framework.join(config)
    os.environ.setdefault("LOCAL_SIZE", config.variables["LOCAL_WORLD_SIZE"])
    start()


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


def before_script(when_imported: WhenImported) -> None:
    """Spare a script the build too. It imports DeepSpeed itself, perhaps after setting variables."""
    for backend in _OP_BUILDERS:
        when_imported(backend, _skip_op_build)
    os.environ.setdefault("LOCAL_SIZE", os.environ.get("WORLD_SIZE", "1"))


def _skip_op_build(backend: ModuleType) -> None:
    setattr(backend, _OP_BUILDERS[backend.__name__], lambda: None)
