"""Lends case runners to threads. A runner keeps its zygotes from one job to the next."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from distrepro.cases.runner import CaseRunner

_PATIENCE = 10.0  # seconds that a cancelled runner gets to end its ranks


class RunnerPool:
    def __init__(self, runners: Sequence[CaseRunner]) -> None:
        self._pythons = dict.fromkeys(runners, "")  # the one that each uses, or used last
        self._idle = list(runners)
        self._wanted: list[str] = []  # the Python of each thread that waits, in their order
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def lend(self, python: str) -> Iterator[CaseRunner]:
        with self._changed:
            self._wanted.append(python)
            self._changed.wait_for(lambda: self._idle and self._next_loan()[1] == python)
            runner, _ = self._next_loan()
            self._wanted.remove(python)
            self._idle.remove(runner)
            self._pythons[runner] = python
            self._changed.notify_all()
        try:
            yield runner
        finally:
            with self._changed:
                self._idle.append(runner)
                self._changed.notify_all()

    def _next_loan(self) -> tuple[CaseRunner, str]:
        """Importing torch takes seconds, so a runner keeps to its Python, or takes one that no other has."""
        loans = [(runner, python) for python in self._wanted for runner in self._idle]
        in_use = self._pythons.values()
        return max(loans, key=lambda loan: (self._pythons[loan[0]] == loan[1], loan[1] not in in_use))

    def close(self) -> None:
        for runner in self._pythons:
            runner.cancel()
        with self._changed:
            self._changed.wait_for(lambda: len(self._idle) == len(self._pythons), _PATIENCE)
            for runner in self._idle:
                runner.close()
