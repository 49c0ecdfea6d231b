import ctypes
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import pytest

FRAMEWORK = os.environ.get("FRAMEWORK", "torch")
FAULTS: dict[str, Callable[[], object]] = {
    "assertion": lambda: pytest.fail("wrong"),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(0),
}

if FRAMEWORK == "torch":
    import torch

    def meet() -> None:
        torch.distributed.barrier()
else:
    from jax.experimental import multihost_utils

    def meet() -> None:
        multihost_utils.sync_global_devices("meet")


@pytest.mark.ranks(framework=FRAMEWORK)
@pytest.mark.parametrize("name", FAULTS)
def test_fault(name: str, rank: int) -> None:
    meet()
    if rank == 1:
        with open("faults", "a") as file:
            print(name, time.time(), file=file)
        FAULTS[name]()
    meet()


@pytest.mark.ranks
def test_stuck(rank: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    loader = iter(torch.utils.data.DataLoader(range(100), num_workers=2))
    next(loader)
    meet()
    if rank == 0:
        Path("stuck").touch()
    ctypes.PyDLL(None).sleep(1000)
