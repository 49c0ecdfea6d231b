"""Tells which known bug a failure is, if any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from distrepro.cases.model import CaseFile
from distrepro.cases.script import compile_symptom
from distrepro.hunting.example import Options
from distrepro.hunting.known.leads import Lead
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.space import Space

_TURNS = 3  # without a fix and with it, before its case is named

Known = tuple[CaseFile | Lead, ...]


@dataclass(frozen=True)
class Recogniser:
    space: Space
    run: Callable[[Options, Sequence[CaseFile]], ExampleOutcome]  # with those cases' fixes
    cases: Sequence[CaseFile]
    leads: Sequence[Lead]
    _own_outcomes: dict[Lead, ExampleOutcome] = field(default_factory=dict)

    def known_as(self, failure: ExampleOutcome) -> Known:
        """For a failure that is shrunk and steady. A fix that removes it is the best evidence."""
        fixes = [case for case in self.cases if case.fix]
        fixed = self.run(failure.options, fixes) if fixes else failure
        if fixed.kind == "passed":
            return self._mended_by(failure, fixes)
        alike = self._looks_like(failure)
        if (fixed.kind, fixed.origin) == (failure.kind, failure.origin):
            # A known bug must not hide one that its fix leaves.
            alike = [each for each in alike if isinstance(each, Lead) or not each.fix]
        elif fixed.failed:
            alike += self._looks_like(fixed)
        return tuple(alike[:1])

    def seems_to_be(self, failure: ExampleOutcome) -> Known:
        """For one on which no fix can be tried. It runs nothing once `leads_like` has seen the failure."""
        return tuple(self._looks_like(failure)[:1])

    def leads_like(self, failure: ExampleOutcome) -> list[Lead]:
        """The most specific first."""
        near = [lead for lead in self.leads if lead.has_trigger(failure.options, self.space.options)]
        alike = [lead for lead in near if lead.has_symptom(failure, self._own_outcome(lead))]
        return sorted(alike, key=lambda lead: -len(lead.needs))

    def _own_outcome(self, lead: Lead) -> ExampleOutcome | None:
        """A lead explains nothing on a release where its own example passes."""
        if not (lead.sometimes or lead in self._own_outcomes):
            self._own_outcomes[lead] = self.run(lead.example, ())
        return self._own_outcomes.get(lead)

    def _looks_like(self, failure: ExampleOutcome) -> list[CaseFile | Lead]:
        """A crash is known by the framework's own error. Other symptoms are in a case's own words."""
        described = {lead.case for lead in self.leads}  # as it must be, if other bugs give the same error
        others = [each for each in self.cases if each.id not in described]
        crashes = [each for each in others if each.case.kind == failure.kind == "crash"]
        by_error = [each for each in crashes if compile_symptom(each.case.symptom).search(failure.facts)]
        by_id = {each.id: each for each in self.cases}
        leads = [lead for lead in self.leads_like(failure) if not lead.case or lead.case in by_id]
        return [*by_error, *(by_id.get(lead.case, lead) for lead in leads)]

    def _mended_by(self, failure: ExampleOutcome, fixes: list[CaseFile]) -> Known:
        def passes(applied: Sequence[CaseFile]) -> bool:
            return self.run(failure.options, applied).kind == "passed"

        needed = _fewest(fixes, [], passes)
        # A race, or a read of stale memory, can pass by chance. So it must come and go with the fixes.
        if all(not passes([]) and passes(needed) for _ in range(_TURNS)):
            return tuple(needed)
        return tuple(lead for lead in self.leads_like(failure) if lead.sometimes)[:1]


def _fewest(
    fixes: list[CaseFile], beside: list[CaseFile], suffice: Callable[[Sequence[CaseFile]], bool]
) -> list[CaseFile]:
    """All of `fixes` suffice with `beside`, and `beside` alone does not. The earlier ones are preferred."""
    if len(fixes) == 1:
        return fixes
    first, second = fixes[: len(fixes) // 2], fixes[len(fixes) // 2 :]
    if suffice(beside + first):
        return _fewest(first, beside, suffice)
    of_second = _fewest(second, beside + first, suffice)
    if suffice(beside + of_second):
        return of_second
    return _fewest(first, beside + of_second, suffice) + of_second
