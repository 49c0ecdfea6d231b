"""Lends case runners to threads. A runner keeps its zygotes from one job to the next."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from distrepro.cases.runner import CaseRunner

_PATIENCE = 10.0  # seconds that a cancelled runner gets to end its ranks


class RunnerPool:
    def __init__(self, runners: Sequence[CaseRunner]) -> None:
        self._runners = runners
        self._idle = dict.fromkeys(runners, "")  # each with the Python that it used last
        self._returned = threading.Condition()

    @contextlib.contextmanager
    def lend(self, python: str) -> Iterator[CaseRunner]:
        """Importing torch takes seconds, so a runner that has just used this Python comes first."""
        with self._returned:
            self._returned.wait_for(lambda: self._idle)
            runner = max(self._idle, key=lambda each: self._idle[each] == python)
            del self._idle[runner]
        try:
            yield runner
        finally:
            with self._returned:
                self._idle[runner] = python
                self._returned.notify_all()

    def close(self) -> None:
        for runner in self._runners:
            runner.cancel()
        with self._returned:
            self._returned.wait_for(lambda: len(self._idle) == len(self._runners), _PATIENCE)
            for runner in self._idle:
                runner.close()
