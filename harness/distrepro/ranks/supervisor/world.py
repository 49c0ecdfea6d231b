"""A world: the ranks of one process group, as the supervisor holds them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from distrepro.ranks.supervisor.rank_handle import RankHandle, wait_for_any
from distrepro.ranks.worker.channel import Message
from distrepro.world_config import WorldConfig

_EXIT_WAIT = 5.0


class World:
    def __init__(
        self,
        config: WorldConfig,
        handles: Sequence[RankHandle],
        held: contextlib.ExitStack,
        note: Callable[[str], None],
    ) -> None:
        self.config = config
        self.handles = list(handles)
        self.note = note  # tells the user of something, once
        self._held = held

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        """What the ranks say within `seconds`; it returns as soon as there is something."""
        watched = [set(handle.fds()) for handle in self.handles]
        ready = wait_for_any(self.handles, seconds)
        return [
            (rank, message)
            for rank, handle in enumerate(self.handles)
            if ready & watched[rank]
            for message in handle.read(ready)
        ]

    def send(self, message: Message) -> None:
        for handle in self.handles:
            handle.channel.post(message)

    def part(self, ranks: Sequence[int]) -> World:
        """Some of the ranks, for a task. They still belong to this world."""
        handles = [self.handles[rank] for rank in ranks]
        return World(
            replace(self.config, world_size=len(handles)), handles, contextlib.ExitStack(), self.note
        )

    def close(self) -> None:
        """Returns once the ranks are gone, so that their ports, locks and devices are free."""
        try:
            for handle in self.handles:
                handle.kill()
            deadline = time.monotonic() + _EXIT_WAIT
            while any(handle.fds() for handle in self.handles) and time.monotonic() < deadline:
                self.events(deadline - time.monotonic())
        finally:
            for handle in self.handles:
                handle.close()
            self._held.close()
