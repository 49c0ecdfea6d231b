"""Draws and tries examples side by side, with a result that depends on the seed alone."""

import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from distrepro.hunting.candidates import Candidate, with_candidate, with_repeat
from distrepro.hunting.example import Options, Value
from distrepro.hunting.outcomes import Kind, Outcome
from distrepro.hunting.runner import Stopped
from distrepro.hunting.triage import Triage

GRACE_SECONDS = 20.0  # for shrinking that is under way when the time is up
_LEAST_SECONDS = 10.0
_MOST_AHEAD = 32
_MOST_KEPT = 5  # of the outcomes that are shown without being candidates
_TICK = 0.2


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    examples: float = math.inf
    in_all: float = math.inf  # seconds, with the imports and the last shrinking

    def after(self, spent: float) -> "Budget":
        """What is left once the imports have taken `spent`. A slow start still gets a short search."""
        left = max(self.in_all - spent - GRACE_SECONDS, _LEAST_SECONDS)
        return Budget(min(self.seconds, left), self.examples)


@dataclass
class Findings:
    """All that a search has seen so far. It does not grow with the number of examples."""

    candidates: list[Candidate] = field(default_factory=list)
    counts: Counter[Kind] = field(default_factory=Counter)
    exercised: set[tuple[str, Value]] = field(default_factory=set)
    unconfirmed: list[Outcome] = field(default_factory=list)  # the first few that did not fail again
    unconfirmed_count: int = 0
    first_of_kind: dict[Kind, Outcome] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def examples(self) -> int:
        return self.counts.total()


@dataclass(frozen=True)
class _Tried:
    outcome: Outcome
    is_repeat: bool = False
    candidate: Candidate | None = None


class Search:
    """`findings` is right at every moment, and whole after an interruption. `cancel` must end all runs."""

    def __init__(self, triage: Triage, cancel: Callable[[], None], watch: Callable[[Findings], None]) -> None:
        self.findings = Findings()
        self._triage, self._cancel, self._watch = triage, cancel, watch
        self._began = self._deadline = 0.0

    def run(self, seed: str, budget: Budget, width: int) -> None:
        self._began = time.monotonic()
        self._deadline = self._began + budget.seconds
        under_way: deque[Future[_Tried | None]] = deque()
        with ThreadPoolExecutor(width) as threads:
            try:
                for number in itertools.count():
                    # An example knows the candidates of those a fixed distance before it, however fast the
                    # others were. The distance starts small, when most failures are new and cost the most.
                    while len(under_way) >= min(2 + number // 4, _MOST_AHEAD):
                        self._take_next(under_way)
                    if number >= budget.examples or time.monotonic() >= self._deadline:
                        break
                    under_way.append(threads.submit(self._try, f"{seed}/{number}", self.findings.candidates))
                while under_way:
                    self._take_next(under_way)
            except BaseException:
                self._deadline = 0.0
                self._cancel()
                for future in under_way:
                    if not future.exception():
                        self._add(future.result())
                raise

    def run_one(self, options: Options) -> None:
        """The example as it is given."""
        self._began = time.monotonic()
        outcome = self._triage.attempt(options, patience=3)
        self._add(_Tried(outcome, candidate=self._triage.explained(outcome) if outcome.failed else None))

    def _try(self, seed: str, known: Sequence[Candidate]) -> _Tried | None:
        """None if there was no time for it."""
        if time.monotonic() >= self._deadline:
            return None
        triggers = [failure.options for candidate in known for failure in candidate.failures]
        try:
            # The check costs a tenth, and a mismatch shows without it as a hang, a crash or a wrong result.
            outcome = self._triage.attempt(self._triage.space.draw(seed, triggers), checks_collectives=False)
        except Stopped:
            return None
        is_repeat = any(candidate.accounts_for(outcome) for candidate in known)
        try:
            is_new = outcome.failed and not is_repeat
            return _Tried(outcome, is_repeat, self._triage.candidate(outcome, known) if is_new else None)
        except Stopped:
            return _Tried(outcome)

    def _take_next(self, under_way: deque[Future[_Tried | None]]) -> None:
        while not wait([under_way[0]], _TICK).done:
            if time.monotonic() >= self._deadline + GRACE_SECONDS:
                self._cancel()
            self._add(None)
        self._add(under_way.popleft().result())

    def _add(self, tried: _Tried | None) -> None:
        found = self.findings
        found.seconds = time.monotonic() - self._began
        if tried:
            outcome = tried.outcome
            found.counts[outcome.kind] += 1
            found.first_of_kind.setdefault(outcome.kind, outcome)
            if outcome.kind in ("passed", "silent"):  # the others did not get as far as a check
                options = self._triage.space.options
                read = outcome.read & options.keys()
                found.exercised |= {(n, outcome.options.get(n, options[n].values[0])) for n in read}
            if tried.candidate:
                found.candidates = with_candidate(found.candidates, tried.candidate)
            elif tried.is_repeat:
                found.candidates = with_repeat(found.candidates, outcome)
            elif outcome.failed:
                found.unconfirmed = [*found.unconfirmed, outcome][:_MOST_KEPT]
                found.unconfirmed_count += 1
        self._watch(found)
