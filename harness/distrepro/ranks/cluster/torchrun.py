"""torchrun's workers find each other through its store, and rank 0's then starts crews across them all."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from distrepro.errors import UserError
from distrepro.ranks.cluster.relay import RemoteMember
from distrepro.ranks.limits import START_TIMEOUT
from distrepro.ranks.supervisor.rank_handle import LocalMember, Member
from distrepro.ranks.supervisor.wording import name_ranks
from distrepro.ranks.supervisor.world import LOOPBACK, Crew, Shape, describe_seat, reserved_port
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.ranks.worker import processes
from distrepro.ranks.worker.channel import Channel, Message

_GREETING_SECONDS = 5


@dataclass(frozen=True)
class Worker:
    rank: int
    world_size: int
    machine: int
    local_rank: int
    local_size: int
    hostname: str
    address: str = ""  # from which it reaches torchrun's store
    backend: str = "gloo"

    @classmethod
    def from_environment(cls) -> Worker:
        names = {"RANK": 0, "WORLD_SIZE": 1, "GROUP_RANK": 0, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        rank, size, machine, local_rank, local_size = (int(os.environ.get(*entry)) for entry in names.items())
        return cls(rank, size, machine, local_rank, local_size, socket.gethostname())


class Leader:
    def __init__(self, own: Worker, backend: str) -> None:
        self._token = secrets.token_hex(16)
        self._followers: dict[int, Channel] = {}
        with _meeting(own, backend) as store:
            self.workers = [
                Worker(**json.loads(store.get(f"worker{rank}"))) for rank in range(own.world_size)
            ]
            distant = next((worker for worker in self.workers if worker.hostname != own.hostname), None)
            self._host = _address_toward(distant.address) if distant else LOOPBACK
            family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
            self._server = socket.create_server((self._host, 0), family=family, backlog=socket.SOMAXCONN)
            store.set("leader", json.dumps([self._host, self._server.getsockname()[1], self._token]))
            self._followers = self._accept(own.world_size)

    def start_crew(
        self, shape: Shape, request: Message, seat_own_rank: Callable[[Message, int | None], LocalMember]
    ) -> Crew:
        """A crew of the first workers' ranks. Each crew has a store of its own, so no two tests meet."""
        workers = self.workers[: shape.world_size]
        with contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
            port, listener = held.enter_context(reserved_port(self._host, shape.framework == "torch"))
            requests = []
            for worker in workers:
                neighbours = sum(other.machine == worker.machine for other in workers)
                on_machine = (worker.machine, worker.local_rank, neighbours)
                seat = describe_seat(shape, worker.rank, (self._host, port), on_machine)
                requests.append({**request, "seat": seat})
            for worker in workers[1:]:
                self._followers[worker.rank].send("seat", **requests[worker.rank])
            distant = [RemoteMember(rank, link) for rank, link in sorted(self._accept(len(workers)).items())]
            for member in distant:
                undo.callback(member.close)
            members: list[Member] = [seat_own_rank(requests[0], listener), *distant]
            undo.pop_all()
            return Crew(shape, members, held.pop_all())

    def _accept(self, world_size: int) -> dict[int, Channel]:
        """A connection from each follower below `world_size`. Whoever lacks the token is dropped."""
        links: dict[int, Channel] = {}
        deadline = time.monotonic() + START_TIMEOUT
        while missing := set(range(1, world_size)) - links.keys():
            followers = self._followers
            gone = [
                rank for rank in missing & followers.keys() if processes.is_readable(followers[rank].fileno())
            ]
            if gone or time.monotonic() > deadline:
                raise ZygoteLost(f"the pytest process of {name_ranks(gone or missing)} does not answer")
            if processes.is_readable(self._server.fileno(), 0.2):
                link = _channel(self._server.accept()[0])
                if processes.is_readable(link.fileno(), _GREETING_SECONDS) and link.read() and link.inbox:
                    greeting = link.inbox.popleft()
                    if secrets.compare_digest(ascii(greeting.get("token")), ascii(self._token)):
                        links[greeting["rank"]] = link
                        continue
                link.close()
        return links

    def dismiss(self, status: int) -> None:
        for follower in self._followers.values():
            follower.send("dismiss", status=status)
            follower.close()
        self._server.close()


def join_as_follower(own: Worker, backend: str) -> tuple[Channel, Callable[[], Channel]]:
    """The link on which the leader gives orders, and a way to open one more for each rank."""
    with _meeting(own, backend) as store:
        host, port, token = json.loads(store.get("leader"))

    def connect() -> Channel:
        try:
            link = _channel(socket.create_connection((host, port), START_TIMEOUT))
        except OSError as error:
            raise UserError(f"rank {own.rank} cannot reach rank 0 at {host}:{port}: {error}") from error
        link.send("greeting", rank=own.rank, token=token)
        return link

    return connect(), connect


@contextlib.contextmanager
def _meeting(own: Worker, backend: str) -> Any:
    import torch.distributed as distributed

    try:
        store = next(distributed.rendezvous("env://", timeout=datetime.timedelta(seconds=START_TIMEOUT)))[0]
        store = distributed.PrefixStore(f"distrepro{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        own = replace(own, address=_address_toward(os.environ["MASTER_ADDR"]), backend=backend)
        store.set(f"worker{own.rank}", json.dumps(asdict(own)))
        yield store
    except (distributed.DistError, ZygoteLost, OSError) as error:
        raise UserError(
            f"torchrun's workers did not all meet; each must collect the same tests ({error})"
        ) from error


def _address_toward(host: str) -> str:
    """The address from which this machine would reach `host`. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _channel(connection: socket.socket) -> Channel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Channel(connection)
