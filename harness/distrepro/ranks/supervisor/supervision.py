"""Watches one task on a world, and decides when to stop waiting."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from distrepro.ranks.limits import DEFAULT_TIMEOUT, MAX_RESTARTS, START_TIMEOUT
from distrepro.ranks.supervisor import deadlocks
from distrepro.ranks.supervisor.diagnosis import Cause, MismatchPolicy, diagnose
from distrepro.ranks.supervisor.transcript import RankTranscript, Transcript
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Importing, Leave, Output, Restarting

_TICK = 0.05
_CAUSE_WAIT = 5.0  # ranks have lost a peer, which has yet to say why
_TEARDOWN_WAIT = 10.0
_STACK_WAIT = 3.0
_QUIET_BEFORE_DEADLOCK = 2.0  # how long the ranks must have said nothing, before we look for one
_LONGEST_IMPORT_STEP = 0.5

Clock = Callable[[], float]


class Watcher:
    """Sees every message as it comes. This one does nothing."""

    def see(self, world: World, rank: int, message: Message) -> None:
        pass

    def idle(self, world: World) -> None:
        pass


@dataclass(frozen=True)
class Rules:
    timeout: float | None = None  # None: what the ranks ask for, or the default
    on_mismatch: MismatchPolicy = "fail"
    grace: float = 0.4  # how long the other ranks may go on after a failure
    # After a failure, end each rank once it is done. That wakes the peers that wait for it, so that they
    # run their teardown; but it also changes what they would have done.
    release_peers: bool = False
    must_exit: bool = False  # the ranks must also exit by themselves, with code 0
    is_enough: Callable[[list[Cause]], bool] | None = None  # these causes need no wait for more
    hidden_folders: Sequence[str] = ()  # their frames are left out of the ranks' stacks


@dataclass(frozen=True)
class Outcome:
    transcript: Transcript
    causes: list[Cause]

    @property
    def agreed(self) -> str | None:
        """How all the ranks ended, such as "passed" or "skipped". None after a failure."""
        return None if self.causes else self.transcript.ranks[0].outcome


def run_with_restarts(attempt: Callable[[int, int], Outcome], world_size: int) -> Outcome:
    """`attempt(restarts, world_size)` runs the task, again as long as all ranks ask for new processes."""
    for restarts in range(MAX_RESTARTS + 1):
        outcome = attempt(restarts, world_size)
        if outcome.agreed != "restart":
            return outcome
        sizes = [
            rank.done.world_size for rank in outcome.transcript.ranks if isinstance(rank.done, Restarting)
        ]
        if len(set(sizes)) > 1:
            headline = f"the ranks asked to restart with different world sizes: {sizes}"
            return Outcome(outcome.transcript, [Cause("disagreement", headline)])
        world_size = sizes[0]
    headline = f"the ranks asked for more than the limit of {MAX_RESTARTS} restarts"
    return Outcome(outcome.transcript, [Cause("disagreement", headline)])


def supervise(
    world: World, rules: Rules, watcher: Watcher | None = None, clock: Clock = time.monotonic
) -> Outcome:
    """Follow the task that the world has been sent. After a failure the world is fit only to be closed."""
    return Supervision(world, rules, watcher or Watcher(), clock).run()


class Supervision:
    def __init__(self, world: World, rules: Rules, watcher: Watcher, clock: Clock) -> None:
        self._world, self._rules, self._watcher, self._clock = world, rules, watcher, clock
        self._begin_task()

    def _begin_task(self) -> None:
        world, rules = self._world, self._rules
        self.transcript = Transcript(
            world.config.world_size, rules.must_exit, rules.hidden_folders, world.config.check_races
        )
        self._ranks = self.transcript.ranks
        self._now = 0.0  # stands still while a rank imports, or is in the debugger
        self._importing_until = 0.0
        self._heard_at = 0.0  # when a rank last said something
        self._patience = _QUIET_BEFORE_DEADLOCK  # how long after that to look for a deadlock
        self._completed_at: float | None = None  # when the ranks last completed a collective

    def run(self) -> Outcome:
        expired = None
        if not self._wait(lambda: self._all("started") or self._troubled(), lambda: START_TIMEOUT):
            expired = START_TIMEOUT
        elif not self._wait_for_task(lambda: self._all("settled") or self._troubled(), self._timeout):
            expired = self._timeout()
        elif self._rules.must_exit and not self._troubled():
            expired = self._see_ranks_exit()
        if expired is not None:
            self._collect_stacks()
        elif self._troubled() and not self.transcript.lost:
            self._wind_down()
        for gap in self.transcript.calls.gaps:
            self._world.note(gap)
        return Outcome(self.transcript, diagnose(self.transcript, expired, self._rules.on_mismatch))

    def _timeout(self) -> float:
        return min(filter(None, (self._rules.timeout, self.transcript.limit)), default=DEFAULT_TIMEOUT)

    def _all(self, state: str) -> bool:
        return all(getattr(rank, state) for rank in self._ranks)

    def _troubled(self) -> bool:
        said = self.transcript
        mismatched = self._rules.on_mismatch == "fail" and said.calls.mismatch()
        return bool(said.faulty or said.lost or mismatched or said.withdrawal_strands_a_peer())

    def _see_ranks_exit(self) -> float | None:
        self._world.send(Leave())
        for rank in self._ranks:
            rank.done = rank.done if rank.exit_code is not None else None
        return None if self._wait_for_task(lambda: self._all("settled"), self._timeout) else self._timeout()

    def _wait_for_task(self, is_over: Callable[[], bool], seconds: Callable[[], float]) -> bool:
        """False if time ran out, or if waiting longer could not help."""
        if self._wait(lambda: is_over() or self._finds_deadlock(), seconds):
            return not self.transcript.deadlock
        if self._completed_at is not None:  # the last of regular collectives falls in the time's second half
            self.transcript.was_progressing = self._now - self._completed_at < self._timeout() / 2
        return False

    def _finds_deadlock(self) -> bool:
        transcript = self.transcript
        if self._now - self._heard_at < self._patience:
            return False
        self._patience *= 2
        suspects = deadlocks.suspects(transcript)
        if not suspects:
            return False
        heard_at = self._heard_at
        self._ask_for_stacks(set(suspects).union(*suspects.values()))
        if self._heard_at == heard_at:
            must_pair = self._rules.on_mismatch == "fail"
            transcript.deadlock = deadlocks.deadlocked(transcript, self._timeout(), must_pair)
        for rank in self._ranks:
            if rank.exit_code is None:  # or it is the stack of a crash
                rank.streams.pop("stack", None)
        return bool(transcript.deadlock)

    def _wind_down(self) -> None:
        transcript, rules = self.transcript, self._rules
        if transcript.faulty:
            self._wait(lambda: self._all("settled") or bool(self._knows_cause()), lambda: _CAUSE_WAIT)

        def has_heard_enough() -> bool:
            if rules.release_peers and transcript.faulty:
                self._kill(lambda rank: rank.done and not rank.needs_teardown)
            if self._all("settled"):
                return True
            is_enough = rules.is_enough if transcript.faulty else None
            return is_enough is not None and is_enough(diagnose(transcript, None, rules.on_mismatch))

        if self._wait(has_heard_enough, lambda: rules.grace if transcript.faulty else min(rules.grace, 0.4)):
            return
        if not transcript.faulty:
            self._collect_stacks()
        self._kill(lambda rank: not (rank.needs_teardown if rank.done else rank.in_teardown or rank.failure))
        self._wait(has_heard_enough, lambda: _TEARDOWN_WAIT if transcript.faulty else 0)

    def _knows_cause(self) -> object:
        transcript = self.transcript
        return transcript.culprits() or transcript.calls.mismatch() or transcript.withdrawal_strands_a_peer()

    def _kill(self, chosen: Callable[[RankTranscript], object]) -> None:
        for rank, handle in zip(self._ranks, self._world.handles, strict=True):
            if chosen(rank):
                rank.killed = True
                handle.kill()

    def _collect_stacks(self) -> None:
        unsettled = [rank for rank in self._ranks if not rank.settled]
        for rank in unsettled:
            rank.killed = True  # the signal may wake it, and what it does then is not the task's doing
        self._ask_for_stacks([rank.number for rank in unsettled])

    def _ask_for_stacks(self, numbers: Collection[int]) -> None:
        asked = []
        for number in numbers:
            if self._ranks[number].exit_code is None:
                self._world.handles[number].ask_for_stack()
                asked.append(self._ranks[number].streams["stack"])
        # A dump comes in small pieces, and the main thread's ends with the script that started the rank.
        self._wait(lambda: all(_is_whole(stack.text()) for stack in asked), lambda: _STACK_WAIT)

    def _wait(self, is_over: Callable[[], bool], seconds: Callable[[], float]) -> bool:
        start = self._now
        while not is_over():
            if self.transcript.lost:
                return True
            if self._now - start >= seconds():
                return False
            before = self._clock()
            importing = before < self._importing_until and not self.transcript.faulty
            paused = importing or any(rank.in_debugger for rank in self._ranks)
            self._listen(_TICK)
            if not paused:
                # A long gap means that this process was stopped or starved, which is not the ranks' doing.
                self._now += min(self._clock() - before, 10 * _TICK)
            self._watcher.idle(self._world)
        return True

    def _listen(self, seconds: float) -> None:
        for number, message in self._world.events(seconds):
            self._hear(number, message)

    def _hear(self, number: int, message: Message) -> None:
        if isinstance(message, Importing):
            self._importing_until = self._clock() + _LONGEST_IMPORT_STEP
        else:
            completed = self.transcript.calls.completed
            self.transcript.add(number, message)
            if self.transcript.calls.completed > completed:
                self._completed_at = self._now
        if not isinstance(message, Output):
            self._heard_at, self._patience = self._now, _QUIET_BEFORE_DEADLOCK
        self._watcher.see(self._world, number, message)


def _is_whole(dump: str) -> bool:
    last_line = dump.rstrip().rpartition("\n")[2]
    return last_line == "  ..." or ("boot.py" in last_line and last_line.endswith("<module>"))
