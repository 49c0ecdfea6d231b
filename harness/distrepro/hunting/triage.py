"""From one failing example to a candidate: confirmed, shrunk, and held against the cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from distrepro.cases.model import CaseFile
from distrepro.cases.script import compile_symptom
from distrepro.hunting.candidates import Candidate, TriageEnd
from distrepro.hunting.example import Options
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.runner import Stopped
from distrepro.hunting.shrinking import Shrinker, is_still_failing
from distrepro.hunting.space import Space

# Time limits, on a clock that leaves out the ranks' waiting for a processor.
HANG_SECONDS = 10.0  # for an example that is run again, or that shrinking tries
PATIENCE = 3  # times that, before an example is first said to hang
_CONFIRMATIONS = 2
_TURNS = 3  # without a fix and with it, before its case is named

Run = Callable[[Options, float, Sequence[CaseFile]], ExampleOutcome]  # as `ExampleRunner.run`


@dataclass(frozen=True)
class Triage:
    """With `guards_fixes`, an example fails if it passes without the cases' fixes and not with them all."""

    space: Space
    run: Run
    cases: Sequence[CaseFile] = ()
    guards_fixes: bool = False

    def attempt(self, options: Options, patience: float = 1) -> ExampleOutcome:
        seconds = HANG_SECONDS * patience
        plain = self.run(options, seconds, ())
        if not self.guards_fixes:
            return plain
        if plain.kind != "passed":
            return replace(plain, kind="upstream") if plain.failed else plain
        fixed = self.run(options, seconds, self._fixes)
        if fixed.failed or fixed.kind in ("passed", "slow"):
            return fixed
        return replace(fixed, kind="crash")  # even a refusal is harm, since the example worked

    def candidate(self, failure: ExampleOutcome, known: Sequence[Candidate]) -> Candidate:
        """`failure` is from a patient run. The candidate's `end` says how far the work on it got."""
        try:
            confirmed = self._confirmed(failure)
        except Stopped:
            return Candidate(failure, end=TriageEnd.CUT_OFF_CONFIRMING)
        if not confirmed:
            return Candidate(failure, end=TriageEnd.DID_NOT_RECUR)
        shrinker = Shrinker(confirmed, self.space, self.attempt)
        try:
            shrinker.shrink(self._earlier_triggers(confirmed, known))
            smallest = shrinker.smallest
            # Shrinking is less patient, so it can end at an example that is only slow.
            is_new_hang = smallest.kind == "hang" and smallest is not confirmed
            if is_new_hang and not self.attempt(smallest.options, PATIENCE).failed:
                return Candidate(confirmed, end=TriageEnd.SHRANK_TO_SLOW)
            return replace(self.explained(smallest), control=shrinker.passing_neighbour)
        except Stopped:
            sure = confirmed if shrinker.smallest.kind == "hang" else shrinker.smallest
            return Candidate(sure, end=TriageEnd.CUT_OFF_SHRINKING)

    def _confirmed(self, failure: ExampleOutcome) -> ExampleOutcome | None:
        """The first of some more runs that fails too. A hang has had its patient run already."""
        for _ in range(_CONFIRMATIONS):
            again = self.attempt(failure.options, 1 if failure.kind == "hang" else PATIENCE)
            if again.failed:
                return failure if again.kind == failure.kind == "hang" else again
        return None

    def explained(self, failure: ExampleOutcome) -> Candidate:
        # An unsteady failure would seem to go away with any fix.
        again = (self.attempt(failure.options) for _ in range(_CONFIRMATIONS))
        if not all(is_still_failing(failure, outcome) for outcome in again):
            return Candidate(failure, end=TriageEnd.UNSTEADY)
        if self.guards_fixes:
            harmful = [case.id for case in self._fixes if not self._passes(failure, [case])]
            blamed = f"the fix for {' or '.join(harmful)}" if harmful else "our fixes together"
            return Candidate(replace(failure, detail=f"with {blamed}: {failure.detail}"))
        return Candidate(failure, known=self._mended_by(failure) or self._described_by(failure))

    def _earlier_triggers(self, failure: ExampleOutcome, known: Sequence[Candidate]) -> list[Options]:
        """Often it is a known bug again, with another value of one option."""
        alike = [each for candidate in known for each in candidate.failures if each.origin == failure.origin]
        return [each.options for each in alike if each.options.keys() <= failure.options.keys()]

    @property
    def _fixes(self) -> list[CaseFile]:
        return [case for case in self.cases if case.fix]

    def _passes(self, failure: ExampleOutcome, fixes: Sequence[CaseFile]) -> bool:
        return self.run(failure.options, HANG_SECONDS, fixes).kind == "passed"

    def _mended_by(self, failure: ExampleOutcome) -> str | None:
        if not (self._fixes and self._passes(failure, self._fixes)):
            return None
        mending = [case for case in self._fixes if self._passes(failure, [case])]
        others = [case for case in self._fixes if case not in mending]
        # A race, or a read of stale memory, can pass by chance. So it must come and go with the fix.
        if mending and all(
            not self._passes(failure, others) and self._passes(failure, mending[:1]) for _ in range(_TURNS)
        ):
            return mending[0].id
        return None

    def _described_by(self, failure: ExampleOutcome) -> str | None:
        """A case without a fix can only be recognised by its error, and a silent one's is its own words."""
        crashes = [case for case in self.cases if not case.fix and case.case.kind == failure.kind == "crash"]
        return next((c.id for c in crashes if compile_symptom(c.case.symptom).search(failure.evidence)), None)
