"""torchrun's workers find each other through its store, and rank 0's then starts worlds across them all."""

import contextlib
import datetime
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from distrepro.errors import UserError
from distrepro.ranks.capacity import check_descriptors
from distrepro.ranks.cluster.gpus import NoGpus
from distrepro.ranks.cluster.relay import Dismiss, RemoteHandle, StartRank, serve_leader
from distrepro.ranks.limits import START_TIMEOUT
from distrepro.ranks.rendezvous import LOOPBACK, rank_config, reserved_port
from distrepro.ranks.supervisor.rank_handle import LocalHandle
from distrepro.ranks.supervisor.wording import name_ranks
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import RankStarter
from distrepro.ranks.worker import processes
from distrepro.ranks.worker.channel import Channel, Message, UnknownMessage
from distrepro.world_config import WorldConfig

_GREETING_SECONDS = 5


class Greeting(Message):
    rank: int
    token: str


@dataclass(frozen=True)
class TorchrunWorker:
    rank: int
    world_size: int
    machine: int
    local_rank: int
    local_size: int
    hostname: str
    address: str = ""  # from which it reaches torchrun's store
    backend: str = "gloo"

    @classmethod
    def from_environment(cls) -> Self:
        names = {"RANK": 0, "WORLD_SIZE": 1, "GROUP_RANK": 0, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        rank, size, machine, local_rank, local_size = (int(os.environ.get(*entry)) for entry in names.items())
        return cls(rank, size, machine, local_rank, local_size, socket.gethostname())


class TorchrunCluster:
    """What rank 0's worker, the leader, holds. The others are its followers."""

    def __init__(
        self,
        own: TorchrunWorker,
        backend: str,
        starter_for: Callable[[Any], RankStarter],
        note: Callable[[str], None],
    ) -> None:
        self.size: int | None = own.world_size
        self._starter_for, self._note = starter_for, note
        self._token = secrets.token_hex(16)
        self._followers: dict[int, Channel] = {}
        with _meeting(own, backend) as store:
            stored = [store.get(f"worker{rank}") for rank in range(own.world_size)]
            self._workers = [TorchrunWorker(**json.loads(text)) for text in stored]
            distant = next((worker for worker in self._workers if worker.hostname != own.hostname), None)
            self._host = _address_toward(distant.address) if distant else LOOPBACK
            family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
            self._server = socket.create_server((self._host, 0), family=family, backlog=socket.SOMAXCONN)
            store.set("leader", json.dumps([self._host, self._server.getsockname()[1], self._token]))
            self._followers = self._accept(own.world_size)

    def backend(self, requested: str, world_size: int) -> str:
        without = [worker.rank for worker in self._workers[:world_size] if worker.backend != "nccl"]
        if requested == "nccl" and without:
            raise NoGpus(f"cannot use NCCL: the machine of rank {without[0]} lacks a GPU for each rank")
        return "gloo" if without or requested == "gloo" else "nccl"

    def start_world(self, config: WorldConfig, request: Message) -> World:
        """A rank under each of the first workers. Each world has a store of its own, so no two meet."""
        workers = self._workers[: config.world_size]
        check_descriptors(len(workers) + 16, f"a world of {len(workers)} ranks")
        with contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
            port, listener = held.enter_context(reserved_port(self._host, config.has_torch_group))
            configs = []
            for worker in workers:
                neighbours = sum(other.machine == worker.machine for other in workers)
                on_machine = (worker.machine, worker.local_rank, neighbours)
                configs.append(rank_config(config, worker.rank, (self._host, port), on_machine))
            for theirs in configs[1:]:
                self._followers[theirs.rank].send(StartRank(theirs, request))
            distant = [RemoteHandle(rank, link) for rank, link in sorted(self._accept(len(workers)).items())]
            for handle in distant:
                undo.callback(handle.close)
            (source,) = self._starter_for(request).sources([configs[0].variables], config.launch)
            own = LocalHandle(source, configs[0], listener)
            undo.pop_all()
            return World(config, [own, *distant], held.pop_all(), self._note)

    def _accept(self, world_size: int) -> dict[int, Channel]:
        """A connection from each follower below `world_size`. Whoever lacks the token is dropped."""
        links: dict[int, Channel] = {}
        deadline = time.monotonic() + START_TIMEOUT
        while missing := set(range(1, world_size)) - links.keys():
            known = missing & self._followers.keys()
            gone = [rank for rank in known if processes.is_readable(self._followers[rank].fileno())]
            if gone or time.monotonic() > deadline:
                raise ZygoteLost(f"the torchrun worker of {name_ranks(gone or missing)} does not answer")
            if processes.is_readable(self._server.fileno(), 0.2):
                link = _channel(self._server.accept()[0])
                with contextlib.suppress(UnknownMessage):  # a stranger may send anything
                    spoke = processes.is_readable(link.fileno(), _GREETING_SECONDS) and link.read()
                    greeting = link.receive(Greeting) if spoke and link.unread else None
                    if greeting and secrets.compare_digest(ascii(greeting.token), ascii(self._token)):
                        links[greeting.rank] = link
                        continue
                link.close()
        return links

    def dismiss(self, status: int) -> None:
        for follower in self._followers.values():
            follower.send(Dismiss(status))
            follower.close()
        self._server.close()


def follow_leader(own: TorchrunWorker, backend: str, starter_for: Callable[[Any], RankStarter]) -> int:
    """Returns the leader's exit status. One link carries its orders, and each rank gets one more."""
    with _meeting(own, backend) as store:
        host, port, token = json.loads(store.get("leader"))

    def connect() -> Channel:
        try:
            link = _channel(socket.create_connection((host, port), START_TIMEOUT))
        except OSError as error:
            raise UserError(f"rank {own.rank} cannot reach rank 0 at {host}:{port}: {error}") from error
        link.send(Greeting(own.rank, token))
        return link

    return serve_leader(connect(), connect, starter_for)


@contextlib.contextmanager
def _meeting(own: TorchrunWorker, backend: str) -> Any:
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
