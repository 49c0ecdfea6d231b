"""Draws and tries examples side by side, with a result that depends on the seed alone."""

import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

from distrepro.hunting.candidates import Candidate, TriageEnd, with_candidate, with_repeat
from distrepro.hunting.example import Options, Value
from distrepro.hunting.outcomes import UNFINISHED, ExampleOutcome, Kind
from distrepro.hunting.runner import CannotRun, Stopped
from distrepro.hunting.triage import PATIENCE, Triage

GRACE_SECONDS = 20.0  # for shrinking that is under way when the time is up
OVERTIME_SECONDS = 120.0  # for examples that have yet to end their first run, since any of them may be a hang
_LEAST_SECONDS = 10.0
_MOST_AHEAD = 32
_MOST_KEPT = 5  # of the outcomes that are shown without being candidates
_TICK = 0.2
_ORDINARY_FIRST = 40  # examples of a hunt for a configuration; after them, every second one is ordinary


class SearchEnd(Enum):  # a value is what the user is told
    EXAMPLES_DONE = "it ran the examples that were asked for"
    TIME_UP = "its time was up"
    OVERTIME_UP = "examples were still running long after its time was up, as on a very busy machine"
    INTERRUPTED = "it was interrupted"
    COULD_NOT_GO_ON = "it could not go on"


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
    # What a verdict rests on. It is all the examples, or in a hunt for a configuration the ordinary ones.
    deciding: Counter[Kind | Literal["unconfirmed"]] = field(default_factory=Counter)
    exercised: set[tuple[str, Value]] = field(default_factory=set)
    unconfirmed: list[ExampleOutcome] = field(default_factory=list)  # the first few that did not fail again
    unconfirmed_count: int = 0
    first_of_kind: dict[Kind, ExampleOutcome] = field(default_factory=dict)
    seconds: float = 0.0
    end: SearchEnd | None = None  # None while it runs

    @property
    def examples(self) -> int:
        return self.counts.total()

    @property
    def unfinished_count(self) -> int:
        return sum(self.deciding[kind] for kind in UNFINISHED)


@dataclass(frozen=True)
class _Tried:
    outcome: ExampleOutcome
    triaged: Candidate | None = None  # of a failure, unless an earlier candidate accounts for it
    error: CannotRun | None = None  # it ended the work on that failure, and ends the search


class Search:
    """`findings` is right at every moment, and whole after an interruption. `cancel` must end all runs."""

    def __init__(
        self,
        triage: Triage,
        cancel: Callable[[], None],
        watch: Callable[[Findings], None],
        sets_odd_apart: bool = False,
    ) -> None:
        self.findings, self._sets_odd_apart = Findings(), sets_odd_apart
        self._triage, self._cancel, self._watch = triage, cancel, watch
        self._began = self._deadline = 0.0
        self._under_way: deque[Future[_Tried]] = deque()  # in the order of their numbers
        self._in_first_run: set[str] = set()  # their seeds; each thread adds and removes its own

    def run(self, seed: str, budget: Budget, width: int) -> None:
        self._began = time.monotonic()
        self._deadline = self._began + budget.seconds
        with ThreadPoolExecutor(width) as threads:
            try:
                self._draw_all(threads, seed, budget.examples)
            except BaseException as error:
                is_interrupt = isinstance(error, KeyboardInterrupt)
                self.findings.end = SearchEnd.INTERRUPTED if is_interrupt else SearchEnd.COULD_NOT_GO_ON
                self._drop_unstarted()
                self._cancel()
                for future in self._under_way:
                    if not future.exception() and future.result().outcome.kind != "cut off":
                        self._add(future.result())
                raise
        if self.findings.counts["cut off"]:
            self.findings.end = SearchEnd.OVERTIME_UP
        elif self.findings.examples < budget.examples:
            self.findings.end = SearchEnd.TIME_UP
        else:
            self.findings.end = SearchEnd.EXAMPLES_DONE

    def run_one(self, options: Options) -> None:
        """The example as it is given."""
        self._began = time.monotonic()
        outcome = self._triage.attempt(options, PATIENCE)
        triaged = Candidate(outcome, end=TriageEnd.CUT_OFF_CONFIRMING) if outcome.failed else None
        try:
            triaged = triaged and self._triage.explained(outcome)
        finally:
            self._add(_Tried(outcome, triaged))
        self.findings.end = SearchEnd.EXAMPLES_DONE

    def _draw_all(self, threads: ThreadPoolExecutor, seed: str, examples: float) -> None:
        for number in itertools.count():
            # An example knows the candidates of those a fixed distance before it, however fast the others
            # were. The distance starts small, when most failures are new and cost the most.
            self._take_until(min(2 + number // 4, _MOST_AHEAD) - 1)
            if number >= examples or time.monotonic() >= self._deadline:
                break
            is_ordinary = self._sets_odd_apart and (number < _ORDINARY_FIRST or number % 2 == 0)
            earlier = self.findings.candidates
            self._under_way.append(threads.submit(self._try, f"{seed}/{number}", earlier, is_ordinary))
        self._take_until(0)

    def _try(self, seed: str, earlier: Sequence[Candidate], is_ordinary: bool) -> _Tried:
        triggers = [failure.options for candidate in earlier for failure in candidate.failures]
        options = self._triage.space.draw(seed, triggers, is_ordinary)
        self._in_first_run.add(seed)
        try:
            outcome = self._triage.attempt(options, PATIENCE)
        except Stopped:
            return _Tried(ExampleOutcome(options, "cut off"))
        finally:
            self._in_first_run.remove(seed)
        if self._is_ordinary(outcome):  # a candidate that is set apart must not hide it
            earlier = [candidate for candidate in earlier if candidate.is_ordinary]
        if not outcome.failed or any(candidate.accounts_for(outcome) for candidate in earlier):
            return _Tried(outcome)
        try:
            return _Tried(outcome, self._triage.candidate(outcome, earlier))
        except CannotRun as error:
            return _Tried(outcome, Candidate(outcome, end=TriageEnd.CUT_OFF_CONFIRMING), error)

    def _is_ordinary(self, outcome: ExampleOutcome) -> bool:
        return not (self._sets_odd_apart and self._triage.space.odd_part(outcome.options))

    def _take_until(self, left: int) -> None:
        """Waits for the oldest examples, until only so many are under way."""
        while len(self._under_way) > left:
            if wait([self._under_way[0]], _TICK).done:
                tried = self._under_way.popleft().result()
                self._add(tried)
                if tried.error:
                    raise tried.error
            else:
                self._tell_progress()
            overdue = time.monotonic() - self._deadline
            if overdue >= 0:
                self._drop_unstarted()
            if overdue >= (OVERTIME_SECONDS if self._in_first_run else GRACE_SECONDS):
                self._cancel()

    def _drop_unstarted(self) -> None:
        self._under_way = deque(future for future in self._under_way if not future.cancel())

    def _add(self, tried: _Tried) -> None:
        found, outcome, triaged = self.findings, tried.outcome, tried.triaged
        found.counts[outcome.kind] += 1
        found.deciding[outcome.kind] += self._is_ordinary(outcome)
        found.first_of_kind.setdefault(outcome.kind, outcome)
        if outcome.kind in ("passed", "silent"):  # the others did not get as far as a check
            options = self._triage.space.options
            read = outcome.read & options.keys()
            found.exercised |= {(n, outcome.options.get(n, options[n].values[0])) for n in read}
        is_known_race = bool(triaged and triaged.lead and triaged.lead.sometimes)
        if triaged and triaged.end is TriageEnd.DID_NOT_RECUR and not is_known_race:
            found.unconfirmed = [*found.unconfirmed, outcome][:_MOST_KEPT]
            found.unconfirmed_count += 1
            found.deciding["unconfirmed"] += self._is_ordinary(outcome)
        elif triaged:
            triaged = replace(triaged, is_ordinary=self._is_ordinary(triaged.failure))
            found.candidates = with_candidate(found.candidates, triaged)
        elif outcome.failed:
            found.candidates = with_repeat(found.candidates, outcome)
        self._tell_progress()

    def _tell_progress(self) -> None:
        self.findings.seconds = time.monotonic() - self._began
        self._watch(self.findings)
