"""Worlds on this machine."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from distrepro.frameworks.records import WITHOUT_GPUS
from distrepro.ranks.capacity import check_descriptors
from distrepro.ranks.cluster import gpus
from distrepro.ranks.rendezvous import LOOPBACK, rank_config, reserved_port
from distrepro.ranks.supervisor.rank_handle import LocalHandle
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_pool import RankStarter
from distrepro.ranks.worker.channel import Message
from distrepro.text import count
from distrepro.world_config import WorldConfig

_FDS_A_RANK = 5
_SPARE_FDS = 16  # for the one that is starting, and for gloo on each


@dataclass
class LocalCluster:
    starter_for: Callable[[Any], RankStarter]
    note: Callable[[str], None]
    size: int | None = None

    def backend(self, requested: str, world_size: int) -> str:
        return gpus.choose_backend(sys.executable, requested, world_size, self.note)

    def start_world(self, config: WorldConfig, request: Message) -> World:
        return start_world(self.starter_for(request), config, self.note)


def start_world(starter: RankStarter, config: WorldConfig, note: Callable[[str], None]) -> World:
    """The ranks join their group while the caller goes on."""
    with contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
        devices = WITHOUT_GPUS
        if config.backend == "nccl":
            leased = held.enter_context(gpus.lease(gpus.visible_devices(), config.world_size, note))
            devices = gpus.variables_for(leased)
        size, port = config.world_size, starter.port or held.enter_context(reserved_port(LOOPBACK, False))[0]
        store = held.enter_context(_store_file()) if config.framework != "jax" else None
        configs = [rank_config(config, rank, (LOOPBACK, port), (0, rank, size)) for rank in range(size)]
        sources = starter.sources([own.variables for own in configs], config.launch)
        check_descriptors(_FDS_A_RANK * size + _SPARE_FDS, f"a world of {count(size, 'rank')}")
        handles = []
        for source, own in zip(sources, configs, strict=True):
            own = replace(own, variables={**own.variables, **devices}, store_path=store)
            handles.append(LocalHandle(source, own))
            undo.callback(handles[-1].close)
        undo.pop_all()
        return World(config, handles, held.pop_all(), note)


@contextlib.contextmanager
def _store_file() -> Iterator[str]:
    """Where torch's ranks meet. Its TCP store asks DNS for the loopback's name, which can take seconds."""
    # A file without a name, so that a killed run leaves nothing. A privileged process's /proc is root's.
    if sys.platform == "linux" and os.stat("/proc/self/fd").st_uid == os.geteuid():
        with tempfile.TemporaryFile() as file:
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory(prefix="distrepro-") as folder:
            yield os.path.join(folder, "store")
