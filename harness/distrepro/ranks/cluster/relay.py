"""A rank on another machine: the leader's end of it, and the follower's loop that passes things on."""

import base64
from collections.abc import Callable
from typing import Any

from distrepro.errors import UserError
from distrepro.ranks.supervisor.rank_handle import LocalHandle, wait_for_any
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import RankStarter
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.messages import Exited, Lost, Output
from distrepro.world_config import RankConfig


class StartRank(Message):
    config: RankConfig
    request: Message


class Dismiss(Message):
    status: int


class AskForStack(Message): ...


class Kill(Message): ...


class EncodedOutput(Message):
    stream: str
    base64: str


class RemoteHandle:
    def __init__(self, rank: int, link: Channel) -> None:
        self.channel = link
        self._rank = rank
        self._gone = False

    def fds(self) -> list[int]:
        return [] if self._gone else [self.channel.fileno()]

    def read(self, ready: set[int]) -> list[Message]:
        is_open = self.channel.read() if self.channel.fileno() in ready else True
        messages = [
            Output(each.stream, base64.b64decode(each.base64)) if isinstance(each, EncodedOutput) else each
            for each in self.channel.messages()
        ]
        self._gone |= any(isinstance(message, Exited | Lost) for message in messages)
        if not (is_open or self._gone):
            self._gone = True
            messages.append(Lost(f"rank {self._rank} died: its torchrun worker has gone"))
        return messages

    def ask_for_stack(self) -> None:
        self.channel.post(AskForStack())

    def kill(self) -> None:
        if not self._gone:
            self.channel.post(Kill())

    def close(self) -> None:
        self._gone = True
        self.channel.close()


def serve_leader(
    orders: Channel, connect: Callable[[], Channel], starter_for: Callable[[Any], RankStarter]
) -> int:
    """Start ranks as the leader asks. Returns the leader's exit status."""
    relayed: dict[Channel, LocalHandle] = {}
    try:
        while True:
            ready = wait_for_any(relayed.values(), None, [each.fileno() for each in (orders, *relayed)])
            for link, handle in list(relayed.items()):
                if not _pass_on(link, handle, ready):
                    relayed.pop(link).close()
                    link.close()
            if orders.fileno() in ready and not orders.read():
                return 1
            while orders.unread and (order := orders.receive(StartRank, Dismiss)):
                if isinstance(order, Dismiss):
                    return order.status
                assert isinstance(order, StartRank)
                link = connect()
                try:
                    starter = starter_for(order.request)
                    (source,) = starter.sources([order.config.variables], order.config.launch)
                    relayed[link] = LocalHandle(source, order.config)
                except (ZygoteLost, UserError) as error:
                    link.send(Lost(str(error)))
                    link.close()
    finally:
        for handle in relayed.values():
            handle.close()


def _pass_on(link: Channel, handle: LocalHandle, ready: set[int]) -> bool:
    """False once the leader has let the rank go."""
    for message in handle.read(ready) if ready.intersection(handle.fds()) else ():
        if isinstance(message, Output):
            message = EncodedOutput(message.stream, base64.b64encode(message.data).decode())
        link.send(message)
    if link.fileno() in ready and not link.read():
        return False
    for message in link.messages():
        if isinstance(message, AskForStack):
            handle.ask_for_stack()
        elif isinstance(message, Kill):
            handle.kill()
        else:
            handle.channel.post(message)
    return True
