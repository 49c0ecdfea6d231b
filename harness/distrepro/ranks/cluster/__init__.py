"""Where ranks run: on this machine, or on the machines that torchrun has joined."""

from typing import Protocol

from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker.channel import Message
from distrepro.world_config import WorldConfig


class Cluster(Protocol):
    size: int | None  # how many ranks it has, where that is fixed

    def backend(self, requested: str, world_size: int) -> str: ...

    def start_world(self, config: WorldConfig, request: Message) -> World:
        """`request` is the caller's own, and tells each machine which starter to use."""
