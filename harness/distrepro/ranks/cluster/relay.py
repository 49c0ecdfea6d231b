"""A rank on another machine: the leader's end of it, and the follower's loop that passes things on."""

from __future__ import annotations

import base64
import select
from collections.abc import Callable

from distrepro.ranks.supervisor.rank_handle import LocalMember
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.ranks.worker.channel import Channel, Message


class RemoteMember:
    def __init__(self, rank: int, link: Channel) -> None:
        self.channel = link
        self._rank = rank
        self._gone = False

    def fds(self) -> list[int]:
        return [] if self._gone else [self.channel.fileno()]

    def read(self, ready: set[int]) -> list[Message]:
        is_open = self.channel.read()
        messages = list(self.channel.inbox)
        self.channel.inbox.clear()
        for message in messages:
            if message["kind"] == "output":
                message["data"] = base64.b64decode(message["data"])
            self._gone |= message["kind"] in ("exit", "lost")
        if not (is_open or self._gone):
            self._gone = True
            messages.append({"kind": "lost", "cause": f"rank {self._rank} died: its pytest process has gone"})
        return messages

    def ask_for_stack(self) -> None:
        self.channel.send("stack")

    def kill(self) -> None:
        if not self._gone:
            self.channel.send("kill")

    def close(self) -> None:
        self._gone = True
        self.channel.close()


def serve_leader(
    orders: Channel, connect: Callable[[], Channel], seat: Callable[[Message], LocalMember]
) -> int:
    """Start ranks as the leader asks. Returns the leader's exit status."""
    relayed: dict[Channel, LocalMember] = {}
    try:
        while True:
            poll = select.poll()
            for fd in {orders.fileno()}.union(
                *([link.fileno(), *rank.fds()] for link, rank in relayed.items())
            ):
                poll.register(fd, select.POLLIN)
            ready = {fd for fd, _ in poll.poll()}
            for link, member in list(relayed.items()):
                if not _pass_on(link, member, ready):
                    relayed.pop(link).close()
                    link.close()
            if orders.fileno() in ready and not orders.read():
                return 1
            while orders.inbox:
                order = orders.inbox.popleft()
                if order["kind"] == "dismiss":
                    return int(order["status"])
                link = connect()
                try:
                    relayed[link] = seat(order)
                except ZygoteLost as error:
                    link.send("lost", cause=str(error))
                    link.close()
    finally:
        for member in relayed.values():
            member.close()


def _pass_on(link: Channel, member: LocalMember, ready: set[int]) -> bool:
    """False once the leader has let the rank go."""
    for message in member.read(ready) if ready.intersection(member.fds()) else ():
        if message["kind"] == "output":
            message["data"] = base64.b64encode(message["data"]).decode()
        link.send(message["kind"], **message)
    if link.fileno() in ready and not link.read():
        return False
    while link.inbox:
        message = link.inbox.popleft()
        if message["kind"] == "stack":
            member.ask_for_stack()
        elif message["kind"] == "kill":
            member.kill()
        else:
            member.channel.send(message["kind"], **message)
    return True
