"""The tasks that a rank is sent. Those sent ahead are run only as long as the gate keeps opening."""

import os
import sys
from collections import deque
from typing import TypeVar

from distrepro.frameworks import RankConfig
from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.gate import STOP, Gate
from distrepro.ranks.worker.messages import Leave, Task
from distrepro.ranks.worker.unmocked import Real

__builtins__ = unmocked.BUILTINS

Reply = TypeVar("Reply", bound=Message)


class TaskQueue:
    def __init__(self, channel: Channel, config: RankConfig, stack_fd: int) -> None:
        self._channel, self._config = channel, config
        self._outputs = [os.dup(1), os.dup(2), stack_fd]  # a test may redirect the first two
        self._put_by: deque[Message] = deque()
        self._gate: Gate | None = None
        self._number, self._vote = 0, STOP

    def take(self) -> Task | None:
        """None once the supervisor says to leave, or has gone."""
        goes_on = self._gate and self._gate.opens(self._number, self._vote)
        while isinstance(task := self._next(), Task):
            if goes_on or not task.is_ahead:
                self._begin(task)
                return task
        return None

    def _next(self) -> Message | None:
        return self._put_by.popleft() if self._put_by else self._channel.receive(Task, Leave)

    def _begin(self, task: Task) -> None:
        self._number, self._vote = task.number, STOP
        if self._gate and self._gate.folder != task.gate:
            self._gate.close()
            self._gate = None
        if task.gate and not self._gate:
            _stop_preempting()
            self._gate = Gate(task.gate, self._config.rank, self._config.world_size, self._outputs)

    def vote(self, checksum: int | None) -> int:
        """At the end of each task. Without a checksum, the vote is to stop."""
        if self._gate:
            self._vote = STOP if checksum is None or self._gate.is_shut() else checksum + 1
            self._gate.cast(self._number, self._vote)
        return self._vote

    def reply(self, kind: type[Reply]) -> Reply | None:
        """Waits for the supervisor's answer to something, which comes behind any tasks that it sent ahead."""
        while isinstance(message := self._channel.receive(kind, Task), Task):
            self._put_by.append(message)
        return message if isinstance(message, kind) else None


def _stop_preempting() -> None:
    """So that a thread which wakes leaves the core to the one that woke it, which will soon wait anyway."""
    if sys.platform == "linux":
        with Real.suppress(OSError):  # only speed is lost
            for thread in map(int, Real.listdir("/proc/self/task")):
                if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                    os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
