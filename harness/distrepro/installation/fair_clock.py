"""A clock that leaves out the time for which ranks were kept waiting for a processor.

It runs while they sleep, wait for each other or compute, so a deadlock and an endless loop both use up their
time. It slows down only as far as other work on the machine slows them down.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from distrepro.ranks.capacity import cores

_SAMPLE_EVERY = 0.25  # seconds; most steps and examples are over before the second sample


class ThreadTimes(NamedTuple):
    ran: float  # seconds on a processor
    waited: float  # seconds in the queue for one; a wait is added only once it is over
    is_runnable: bool


_NEW_THREAD = ThreadTimes(0, 0, is_runnable=False)


class FairClock:
    """Call it for the time. `pids` gives the ranks, whose threads and descendants all count."""

    def __init__(self, pids: Callable[[], Iterable[int]]) -> None:
        self._pids = pids
        self._now, self._speed = 0.0, 1.0
        self._read_at = self._sampled_at = time.monotonic()
        self._threads: dict[str, ThreadTimes] | None = None

    def __call__(self) -> float:
        real = time.monotonic()
        self._now += (real - self._read_at) * self._speed
        self._read_at = real
        if real - self._sampled_at >= _SAMPLE_EVERY:
            self._speed = self._measure_speed(real - self._sampled_at)
            self._sampled_at = real
        return self._now

    def _measure_speed(self, seconds: float) -> float:
        if not os.path.exists("/proc/self/schedstat"):  # only the whole machine's load is known, as on macOS
            return cores() / max(os.getloadavg()[0], cores())
        before = self._threads
        self._threads = {name: times for pid in self._pids() for name, times in threads_of(pid)}
        return 1.0 if before is None else speed_between(before, self._threads, seconds)


def speed_between(before: dict[str, ThreadTimes], after: dict[str, ThreadTimes], seconds: float) -> float:
    """From 0 to 1, by the thread that waited longest. It is never less than what the busiest one got."""
    longest_wait = longest_run = 0.0
    for name, late in after.items():
        early = before.get(name, _NEW_THREAD)
        ran = late.ran - early.ran
        is_starved = early.is_runnable and late.is_runnable and not ran
        longest_wait = max(longest_wait, seconds if is_starved else late.waited - early.waited)
        longest_run = max(longest_run, ran)
    return min(max(seconds - longest_wait, longest_run) / seconds, 1.0)


def threads_of(pid: int) -> Iterator[tuple[str, ThreadTimes]]:
    with contextlib.suppress(OSError):  # the process has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError, ValueError, IndexError):  # the thread has ended
                ran, waited, _ = map(int, (thread / "schedstat").read_bytes().split())
                state = (thread / "stat").read_bytes().rpartition(b")")[2].split()[0]
                # A kernel that keeps no such times gives zeros, which must not look like starving.
                yield thread.name, ThreadTimes(ran / 1e9, waited / 1e9, state == b"R" and ran > 0)
                for child in (thread / "children").read_bytes().split():
                    yield from threads_of(int(child))
