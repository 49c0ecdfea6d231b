"""Where the ranks of a world meet, and what each is told about it."""

import contextlib
import socket
import sys
from collections.abc import Iterator

from distrepro.world_config import RankConfig, WorldConfig

LOOPBACK = "127.0.0.1"
ON_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"
)


@contextlib.contextmanager
def reserved_port(host: str, listening: bool) -> Iterator[tuple[int, int | None]]:
    """A port that nobody else is given, and its socket if that is `listening`: no rank then has to retry."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        # Bound but not listening, it lets rank 0's own server take the port.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        port = holder.getsockname()[1]
        if listening:
            holder.listen(socket.SOMAXCONN)
        elif sys.platform != "linux":
            holder.close()  # BSD sockets do not share a bound address
        yield port, holder.fileno() if listening else None


def rank_config(
    world: WorldConfig, rank: int, address: tuple[str, int], on_machine: tuple[int, int, int]
) -> RankConfig:
    """`on_machine` is the machine's number, the rank's number on it, and how many ranks it has."""
    host, port = address
    machine, local_rank, local_size = on_machine
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": machine,
        "GROUP_WORLD_SIZE": -(-world.world_size // local_size),
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world.world_size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": f"distrepro-{port}",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    if host == LOOPBACK:
        variables |= ON_LOOPBACK
    texts = {name: str(value) for name, value in variables.items()}
    return RankConfig(**vars(world), rank=rank, local_rank=local_rank, host=host, port=port, variables=texts)
