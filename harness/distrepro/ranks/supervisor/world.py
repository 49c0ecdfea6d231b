"""A crew: the ranks of one process group."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrepro.ranks.cluster import gpus
from distrepro.ranks.supervisor.rank_handle import LocalMember, Member
from distrepro.ranks.supervisor.zygote_handle import Program, Zygote
from distrepro.ranks.worker.channel import Message

LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_EXIT_WAIT = 5.0

Event = tuple[int, Message]


@dataclass(frozen=True)
class Shape:
    """What a crew is like. Jobs of one shape can run on the same ranks."""

    world_size: int
    framework: str | None = "torch"
    backend: str = "gloo"
    devices: int = 1
    record_calls: bool = True


class Crew:
    def __init__(self, shape: Shape, members: Sequence[Member], held: contextlib.ExitStack) -> None:
        self.shape = shape
        self.members = list(members)
        self._held = held

    def events(self, seconds: float) -> list[Event]:
        """What the ranks say within `seconds`; it returns as soon as there is something."""
        poll = select.poll()
        watched = [set(member.fds()) for member in self.members]
        for fd in set().union(*watched):
            poll.register(fd, select.POLLIN)
        ready = {fd for fd, _ in poll.poll(min(max(seconds, 0), 3600) * 1000)}
        return [
            (rank, message)
            for rank, member in enumerate(self.members)
            if ready & watched[rank]
            for message in member.read(ready)
        ]

    def send(self, kind: str, **fields: Any) -> None:
        for member in self.members:
            member.channel.send(kind, **fields)

    def part(self, ranks: Sequence[int]) -> Crew:
        """Some of the members, for a job. They still belong to this crew."""
        members = [self.members[rank] for rank in ranks]
        return Crew(replace(self.shape, world_size=len(members)), members, contextlib.ExitStack())

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    def close(self) -> None:
        """Returns once the ranks are gone, so that their ports, locks and devices are free."""
        try:
            self.kill()
            deadline = time.monotonic() + _EXIT_WAIT
            while any(member.fds() for member in self.members) and time.monotonic() < deadline:
                self.events(deadline - time.monotonic())
        finally:
            for member in self.members:
                member.close()
            self._held.close()


def start_crew(zygote: Zygote, spawned: Program | None, shape: Shape, note: Callable[[str], None]) -> Crew:
    """Ranks on this machine. They join their group while the caller goes on."""
    with contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
        environment = {}
        if shape.backend == "nccl":
            leased = held.enter_context(gpus.lease(gpus.visible_devices(), shape.world_size, note))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(leased)
        port, _ = held.enter_context(reserved_port(LOOPBACK, listening=False))
        store = held.enter_context(_store_file()) if shape.framework == "torch" else None
        members = []
        for rank in range(shape.world_size):
            seat = describe_seat(shape, rank, (LOOPBACK, port), (0, rank, shape.world_size))
            seat["environment"] |= environment
            seat["place"]["store_path"] = store
            members.append(LocalMember(zygote, spawned, seat, None))
            undo.callback(members[-1].close)
        undo.pop_all()
        return Crew(shape, members, held.pop_all())


@contextlib.contextmanager
def _store_file() -> Iterator[str]:
    """Where torch's ranks meet. Its TCP store asks DNS for the loopback's name, which can take seconds."""
    # A file without a name, so that a killed run leaves nothing. A privileged process's /proc is root's.
    if sys.platform == "linux" and os.stat("/proc/self/fd").st_uid == os.geteuid():
        with open(os.memfd_create("store")) as file:
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory(prefix="distrepro-") as folder:
            yield os.path.join(folder, "store")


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


def describe_seat(
    shape: Shape, rank: int, address: tuple[str, int], on_machine: tuple[int, int, int]
) -> dict[str, Any]:
    """`on_machine` is the machine's number, the rank's number on it, and how many ranks it has."""
    host, port = address
    machine, local_rank, local_size = on_machine
    variables = {
        "RANK": rank,
        "WORLD_SIZE": shape.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": machine,
        "GROUP_WORLD_SIZE": -(-shape.world_size // local_size),
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": shape.world_size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": f"distrepro-{port}",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    if host == LOOPBACK:
        variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK_INTERFACE)
    place = {
        "framework": shape.framework,
        "backend": shape.backend,
        "rank": rank,
        "world_size": shape.world_size,
        "local_rank": local_rank,
        "devices": shape.devices,
        "host": host,
        "port": port,
    }
    environment = {name: str(value) for name, value in variables.items()}
    return {"place": place, "environment": environment, "record_calls": shape.record_calls}
