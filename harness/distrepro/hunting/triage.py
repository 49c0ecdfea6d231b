"""From one failing example to a candidate: confirmed, shrunk, and held against the known bugs."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from distrepro.cases.model import CaseFile
from distrepro.hunting.candidates import Candidate, TriageEnd
from distrepro.hunting.example import Options
from distrepro.hunting.known.leads import Lead
from distrepro.hunting.known.recognition import Recogniser
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.runner import Stopped
from distrepro.hunting.shrinking import Shrinker, is_still_failing
from distrepro.hunting.space import Space

# Time limits, on a clock that leaves out the ranks' waiting for a processor.
HANG_SECONDS = 10.0  # for an example that is run again, or that shrinking tries
PATIENCE = 3  # times that, before an example is first said to hang
_CONFIRMATIONS = 2

Run = Callable[[Options, float, Sequence[CaseFile]], ExampleOutcome]  # as `ExampleRunner.run`


@dataclass(frozen=True)
class Triage:
    """With `guards_fixes`, an example fails if it passes without the cases' fixes and not with them all."""

    space: Space
    run: Run
    cases: Sequence[CaseFile] = ()
    guards_fixes: bool = False
    leads: Sequence[Lead] = ()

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

    def candidate(self, failure: ExampleOutcome, earlier: Sequence[Candidate]) -> Candidate:
        """`failure` is from a patient run. The candidate's `end` says how far the work on it got."""
        try:
            triggers = [lead.needs for lead in self._recogniser.leads_like(failure)]
            confirmed = self._confirmed(failure)
        except Stopped:
            return self._unfinished(failure, TriageEnd.CUT_OFF_CONFIRMING)
        if not confirmed:
            return self._unfinished(failure, TriageEnd.DID_NOT_RECUR)
        shrinker = Shrinker(confirmed, self.space, self.attempt)
        try:
            shrinker.shrink([*self._earlier_triggers(confirmed, earlier), *triggers])
            smallest = shrinker.smallest
            # Shrinking is less patient, so it can end at an example that is only slow.
            is_new_hang = smallest.kind == "hang" and smallest is not confirmed
            if is_new_hang and not self.attempt(smallest.options, PATIENCE).failed:
                return self._unfinished(confirmed, TriageEnd.SHRANK_TO_SLOW)
            return replace(self.explained(smallest), control=shrinker.passing_neighbour)
        except Stopped:
            sure = confirmed if shrinker.smallest.kind == "hang" else shrinker.smallest
            return self._unfinished(sure, TriageEnd.CUT_OFF_SHRINKING)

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
            return self._unfinished(failure, TriageEnd.UNSTEADY)
        if self.guards_fixes:
            kinds = {case.id: self.run(failure.options, HANG_SECONDS, [case]).kind for case in self._fixes}
            harmful = [case_id for case_id, kind in kinds.items() if kind != "passed"]
            blamed = f"the fix for {' or '.join(harmful)}" if harmful else "our fixes together"
            return Candidate(replace(failure, detail=f"with {blamed}: {failure.detail}"))
        return Candidate(failure, known=self._recogniser.known_as(failure))

    def _unfinished(self, failure: ExampleOutcome, end: TriageEnd) -> Candidate:
        with contextlib.suppress(Stopped):  # it is then shown as new, with the reason
            return Candidate(failure, known=self._recogniser.seems_to_be(failure), end=end)
        return Candidate(failure, end=end)

    def _earlier_triggers(
        self, failure: ExampleOutcome, earlier: Sequence[Candidate]
    ) -> list[Collection[str]]:
        """Often it is the same bug again, with another value of one option."""
        alike = [
            each for candidate in earlier for each in candidate.failures if each.origin == failure.origin
        ]
        return [each.options for each in alike if each.options.keys() <= failure.options.keys()]

    @property
    def _fixes(self) -> list[CaseFile]:
        return [case for case in self.cases if case.fix]

    @cached_property
    def _recogniser(self) -> Recogniser:
        """Harm from a fix is never a known bug."""
        cases, leads = ((), ()) if self.guards_fixes else (self.cases, self.leads)
        return Recogniser(
            self.space, lambda options, fixes: self.run(options, HANG_SECONDS, fixes), cases, leads
        )
