"""Threads that build environments while others run what is built already."""

import queue
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from distrepro.cases.runner import CaseRunner

BUILDERS = 3  # they mostly wait for a download, or for each other's layers
_PATIENCE = 10.0  # seconds that a runner gets to end its ranks

Output = TypeVar("Output")

# The Python that the work will use, and the work.
Ready = tuple[str, Callable[[CaseRunner], Iterator[Output]]]


class Pipeline(Generic[Output]):
    """Each running thread has one runner for life. No thread starts before there is work for it."""

    def __init__(self, open_runner: Callable[[], CaseRunner], width: int) -> None:
        self._open_runner, self._width = open_runner, width
        self._changed = threading.Condition()
        self._unbuilt: list[Callable[[], Ready[Output]]] = []
        self._ready: list[Ready[Output]] = []
        self._warm: set[str] = set()
        self._outputs: queue.SimpleQueue[Output | BaseException] = queue.SimpleQueue()
        self._builders: list[threading.Thread] = []
        self._running: list[threading.Thread] = []
        self._runners: list[CaseRunner] = []
        self._idle = 0
        self.closed = False

    def submit(self, build: Callable[[], Ready[Output]]) -> None:
        with self._changed:
            self._unbuilt.append(build)
            if len(self._builders) < BUILDERS:
                self._builders.append(self._start(self._build_all))
            self._changed.notify_all()

    def next_output(self) -> Output:
        output = self._outputs.get()
        if isinstance(output, BaseException):
            raise output
        return output

    def close(self, cancel: bool) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
            runners = list(self._runners) if cancel else []
        for runner in runners:
            runner.cancel()
        for thread in self._running:
            thread.join(_PATIENCE)

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._outputs.put(error)

        # A daemon, since it may be waiting for a layer that another process builds.
        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _build_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.closed or self._unbuilt)
                if self.closed:
                    return
                build = self._unbuilt.pop(0)
            ready = build()
            with self._changed:
                self._ready.append(ready)
                if not self.closed and len(self._ready) > self._idle and len(self._running) < self._width:
                    self._running.append(self._start(self._run_all))
                self._changed.notify_all()

    def _run_all(self) -> None:
        own: set[str] = set()
        with self._open_runner() as runner:
            with self._changed:
                self._runners.append(runner)
            while work := self._take(own):
                for output in work(runner):
                    self._outputs.put(output)

    def _take(self, own: set[str]) -> Callable[[CaseRunner], Iterator[Output]] | None:
        """Importing torch takes seconds, so a thread keeps to its Pythons and leaves the others theirs."""
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self.closed or self._ready)
            self._idle -= 1
            if self.closed:
                return None
            python, work = min(self._ready, key=lambda ready: (ready[0] not in own, ready[0] in self._warm))
            self._ready.remove((python, work))
            own.add(python)
            self._warm.add(python)
            return work
