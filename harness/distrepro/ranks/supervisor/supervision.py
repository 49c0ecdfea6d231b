"""Watches one job on a crew, and decides when to stop waiting."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distrepro.ranks.limits import DEFAULT_TIMEOUT, MAX_RESTARTS, START_TIMEOUT
from distrepro.ranks.supervisor.diagnosis import Cause, MismatchPolicy, diagnose
from distrepro.ranks.supervisor.transcript import Record
from distrepro.ranks.supervisor.world import Crew
from distrepro.ranks.worker.channel import Message

_TICK = 0.05
_CAUSE_WAIT = 5.0  # ranks have lost a peer, which has yet to say why
_TEARDOWN_WAIT = 10.0
_STACK_WAIT = 3.0
_LONGEST_IMPORT_STEP = 0.5


class Watcher:
    """Sees every message as it comes. This one does nothing."""

    def see(self, crew: Crew, rank: int, message: Message) -> None:
        pass

    def idle(self, crew: Crew) -> None:
        pass


@dataclass(frozen=True)
class Rules:
    timeout: float | None = None  # None: what the ranks ask for, or the default
    on_mismatch: MismatchPolicy = "fail"
    grace: float = 0.4  # how long the other ranks may go on after a failure
    # After a failure, end each rank once it is done. That wakes the peers that wait for it, so that they
    # run their teardown; but it also changes what they would have done.
    release_peers: bool = False
    is_script: bool = False  # the ranks must also exit by themselves, with code 0
    is_enough: Callable[[list[Cause]], bool] | None = None  # these causes need no wait for more


@dataclass(frozen=True)
class Outcome:
    record: Record
    causes: list[Cause]

    @property
    def agreed(self) -> str | None:
        """How all the ranks ended, such as "passed" or "skipped". None after a failure."""
        return None if self.causes else self.record.ranks[0].outcome


def run_with_restarts(attempt: Callable[[int], Outcome]) -> Outcome:
    """`attempt(restarts)` runs the job; it is called again as long as all ranks ask for new processes."""
    for restarts in range(MAX_RESTARTS + 1):
        outcome = attempt(restarts)
        if outcome.agreed != "restart":
            return outcome
    headline = f"the ranks asked for more than the limit of {MAX_RESTARTS} restarts"
    return Outcome(outcome.record, [Cause("disagreement", headline)])


def run_job(crew: Crew, job: dict[str, Any], rules: Rules, watcher: Watcher | None = None) -> Outcome:
    crew.send("job", **job)
    return supervise(crew, rules, watcher)


def supervise(crew: Crew, rules: Rules, watcher: Watcher | None = None) -> Outcome:
    """Follow the job that the crew has been sent. After a failure the crew is fit only to be closed."""
    return _Supervision(crew, rules, watcher or Watcher()).run()


class _Supervision:
    def __init__(self, crew: Crew, rules: Rules, watcher: Watcher) -> None:
        self._crew, self._rules, self._watcher = crew, rules, watcher
        self._record = Record(crew.shape.world_size, rules.is_script)
        self._ranks = self._record.ranks
        self._now = 0.0  # stands still while a rank imports, or is in the debugger
        self._importing_until = 0.0

    def run(self) -> Outcome:
        expired = None
        if not self._wait(lambda: self._all("started") or self._troubled(), lambda: START_TIMEOUT):
            expired = START_TIMEOUT
        elif not self._wait(lambda: self._all("settled") or self._troubled(), self._timeout):
            expired = self._timeout()
        elif self._rules.is_script and not self._troubled():
            expired = self._see_ranks_exit()
        if expired is not None:
            self._collect_stacks()
        elif self._troubled() and not self._record.lost:
            self._wind_down()
        return Outcome(self._record, diagnose(self._record, expired, self._rules.on_mismatch))

    def _timeout(self) -> float:
        return min(filter(None, (self._rules.timeout, self._record.limit)), default=DEFAULT_TIMEOUT)

    def _all(self, state: str) -> bool:
        return all(getattr(rank, state) for rank in self._ranks)

    def _troubled(self) -> bool:
        record = self._record
        mismatched = self._rules.on_mismatch == "fail" and record.calls.mismatch()
        return bool(record.faulty or record.lost or mismatched or record.withdrawal_strands_a_peer())

    def _see_ranks_exit(self) -> float | None:
        self._crew.send("leave")
        for rank in self._ranks:
            rank.done = rank.done if rank.exit_code is not None else None
        return None if self._wait(lambda: self._all("settled"), self._timeout) else self._timeout()

    def _wind_down(self) -> None:
        record, rules = self._record, self._rules
        if record.faulty:
            self._wait(lambda: self._all("settled") or bool(self._knows_cause()), lambda: _CAUSE_WAIT)

        def has_heard_enough() -> bool:
            if rules.release_peers and record.faulty:
                self._kill(lambda rank: rank.done and not rank.holds_fixtures)
            if (
                rules.is_enough
                and record.faulty
                and rules.is_enough(diagnose(record, None, rules.on_mismatch))
            ):
                return True
            return self._all("settled")

        if self._wait(has_heard_enough, lambda: rules.grace if record.faulty else min(rules.grace, 0.4)):
            return
        if not record.faulty:
            self._collect_stacks()
        self._kill(lambda rank: not (rank.holds_fixtures if rank.done else rank.in_teardown or rank.failure))
        self._wait(has_heard_enough, lambda: _TEARDOWN_WAIT if record.faulty else 0)

    def _knows_cause(self) -> object:
        record = self._record
        return record.culprits() or record.calls.mismatch() or record.withdrawal_strands_a_peer()

    def _kill(self, chosen: Callable[[Any], object]) -> None:
        for rank, member in zip(self._ranks, self._crew.members, strict=True):
            if chosen(rank):
                rank.killed = True
                member.kill()

    def _collect_stacks(self) -> None:
        asked = []
        for rank, member in zip(self._ranks, self._crew.members, strict=True):
            if not rank.settled:
                rank.killed = True  # the signal may wake it, and what it does then is not the job's doing
                member.ask_for_stack()
                asked.append(rank.streams["stack"])
        # A dump comes in small pieces, and the main thread's ends with the script that started the rank.
        self._wait(lambda: all(_is_whole(stack.text()) for stack in asked), lambda: _STACK_WAIT)

    def _wait(self, is_over: Callable[[], bool], seconds: Callable[[], float]) -> bool:
        start = self._now
        while not is_over():
            if self._record.lost:
                return True
            if self._now - start >= seconds():
                return False
            before = time.monotonic()
            importing = before < self._importing_until and not self._record.faulty
            paused = importing or any(rank.in_debugger for rank in self._ranks)
            for number, message in self._crew.events(_TICK):
                self._record.add(number, message)
                if message["kind"] == "importing":
                    self._importing_until = time.monotonic() + _LONGEST_IMPORT_STEP
                self._watcher.see(self._crew, number, message)
            if not paused:
                # A long gap means that this process was stopped or starved, which is not the ranks' doing.
                self._now += min(time.monotonic() - before, 10 * _TICK)
            self._watcher.idle(self._crew)
        return True


def _is_whole(dump: str) -> bool:
    last_line = dump.rstrip().rpartition("\n")[2]
    return last_line == "  ..." or ("boot.py" in last_line and last_line.endswith("<module>"))
