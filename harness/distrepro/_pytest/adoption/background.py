"""Follows ranks that someone else waits for and judges. A thread listens, since the caller may not."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection

from distrepro.ranks.supervisor.diagnosis import Cause, observations
from distrepro.ranks.supervisor.rank_handle import wait_for_any
from distrepro.ranks.supervisor.supervision import Rules, Supervision, Watcher
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Exited, Leave, Lost, Output

_TICK = 0.05
# A caller takes the first exit for the cause. So that of a rank which only lost a peer is held back.
_HELD_FOR_A_CULPRIT = 2.0
_HELD_BEHIND_A_CULPRIT = 0.25


class BackgroundSupervision(Supervision):
    """`on_exit(rank, code)` is called on any thread. An exit with one of `quiet_codes` is no fault."""

    def __init__(
        self,
        world: World,
        rules: Rules,
        watcher: Watcher,
        quiet_codes: Collection[int],
        on_exit: Callable[[int, int], None],
    ) -> None:
        super().__init__(world, rules, watcher, time.monotonic)
        self._quiet_codes, self._on_exit = quiet_codes, on_exit
        self._untold: dict[int, tuple[int, float]] = {}  # by rank, its exit code and when that came
        self._running = set(range(len(world.handles)))
        self._error: Exception | None = None
        self._changed = threading.Condition()
        self._outputs = {"stdout": os.dup(1), "stderr": os.dup(2)}  # as a child would inherit them
        self._thread = threading.Thread(target=self._listen_to_the_end, name="distrepro", daemon=True)
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return not (self._running or self._untold)

    def _begin_task(self) -> None:
        super()._begin_task()
        self._expired: float | None = None
        for rank in self._ranks:
            rank.started = True

    def next_task(self) -> None:
        with self._changed:
            self._begin_task()
            for rank in self._ranks:
                rank.killed = rank.number not in self._running

    def wait(self, until: Callable[[], object], seconds: float | None = None) -> bool:
        """False after a hang, which ends the ranks. Only time spent here counts."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        with self._changed:
            left = self._timeout() - self._now
            in_time = self._wait_for_task(
                lambda: bool(self.is_over or until() or time.monotonic() >= deadline), lambda: left
            )
        if not in_time:
            self.give_up(self._timeout())
        elif self.transcript.lost:
            self.close()
        if self._error:
            raise self._error
        return in_time

    def give_up(self, seconds: float | None = None) -> None:
        """Calls it a hang."""
        with self._changed:
            self._expired = seconds or self._now
            self._collect_stacks()
        self.close()

    def wind_down(self) -> None:
        """After a fault: the other ranks get a moment to finish, and are all ended if one does not."""
        with self._changed:
            settled = self._wait(lambda: self._all("settled"), lambda: self._rules.grace)
        if not settled:
            self.close()

    def observations(self) -> list[Cause]:
        with self._changed:
            self._catch_up()
            return observations(self.transcript, self._expired)

    def disown(self, number: int) -> None:
        """The caller is about to end this rank, and what follows from that is not the task's doing."""
        with self._changed:
            self._catch_up()
            self._ranks[number].killed |= number in self._running
            self._tell_exit(number)

    def close(self) -> None:
        """Returns once the ranks are gone."""
        with self._changed:
            self._catch_up()
            self._kill(lambda rank: rank.number in self._running)
            for number in list(self._untold):
                self._tell_exit(number)
        self._thread.join()

    def _listen(self, seconds: float) -> None:
        self._changed.wait(seconds)

    def _listen_to_the_end(self) -> None:
        try:
            while not self.is_over:
                with self._changed:
                    fds = [fd for handle in self._world.handles for fd in handle.fds()]
                wait_for_any([], _TICK, fds)
                with self._changed:
                    self._catch_up()
        except Exception as error:  # for the caller, since a check that stops must not pass
            self._error = error
        with self._changed:
            self._world.close()
            for fd in self._outputs.values():
                os.close(fd)
            self._untold |= dict.fromkeys(self._running, (-signal.SIGKILL, 0.0))
            self._running.clear()
            for number in list(self._untold):
                self._tell_exit(number)
            self._changed.notify_all()

    def _catch_up(self) -> None:
        super()._listen(0)
        if self._all("settled"):
            for rank, handle in zip(self._ranks, self._world.handles, strict=True):
                if rank.needs_teardown and not self.transcript.faulty:
                    rank.done = None
                    handle.channel.post(Leave())
        hold = _HELD_FOR_A_CULPRIT if self._running else 0
        if self.transcript.culprits():
            hold = _HELD_BEHIND_A_CULPRIT
        for number, (_, when) in list(self._untold.items()):
            rank = self._ranks[number]
            if rank.killed or not rank.only_lost_a_peer or time.monotonic() >= when + hold:
                self._tell_exit(number)
        self._changed.notify_all()

    def _hear(self, number: int, message: Message) -> None:
        if isinstance(message, Output) and message.stream in self._outputs:
            with (
                contextlib.suppress(OSError),
                open(self._outputs[message.stream], "wb", closefd=False) as file,
            ):
                file.write(message.data)
        elif isinstance(message, Exited | Lost):
            code = message.code if isinstance(message, Exited) else -signal.SIGKILL
            self._running.discard(number)
            self._untold[number] = (code, time.monotonic())
            if code in (-signal.SIGSEGV, -signal.SIGBUS):  # it crashed before it could be ended
                self._ranks[number].killed = False
            if code in self._quiet_codes:
                message = Exited(0)
        super()._hear(number, message)

    def _tell_exit(self, number: int) -> None:
        if number in self._untold:
            self._on_exit(number, self._untold[number][0])
            del self._untold[number]
