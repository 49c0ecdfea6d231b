"""What the ranks of a world are told as they start."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class WorldConfig:
    """What all the ranks of a world have in common."""

    world_size: int
    framework: str | None = "torch"
    backend: str = "gloo"
    gloo_for_cpu: bool = field(default=False, kw_only=True)  # beside NCCL, which refuses CPU tensors
    devices: int = 1
    check_collectives: bool = True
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
