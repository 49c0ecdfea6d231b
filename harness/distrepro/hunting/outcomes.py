"""How one run of an example ended."""

import os
from dataclasses import dataclass, field
from typing import Literal

from distrepro.hunting.example import WORLD_OPTIONS, Options
from distrepro.hunting.faults import Fault, FaultKind, Origin
from distrepro.hunting.tasks import OptionsRead
from distrepro.installation.runner import TaskRun
from distrepro.ranks.supervisor.diagnosis import Cause
from distrepro.ranks.supervisor.wording import ending
from distrepro.text import one_line

# "upstream" is for a hunt that guards our fixes: the example fails without them, so it says nothing of them.
# "slow": it was still completing collectives at its time limit. "cut off": the hunt ended before it did.
Kind = Literal["passed", "hang", "upstream", "slow", "cut off", FaultKind]
FAILURES: tuple[Kind, ...] = ("silent", "crash", "hang")  # the worst first
UNFINISHED: tuple[Kind, ...] = ("slow", "cut off")  # either may be a hang


@dataclass(frozen=True)
class ExampleOutcome:
    options: Options  # those of the example that the ranks read; the others cannot have mattered
    kind: Kind
    origin: Origin = field(default_factory=Origin)
    detail: str = ""
    evidence: str = ""
    read: frozenset[str] = frozenset()  # also those that were left at their first value
    facts: str = ""  # the text in which a case's symptom is looked for

    @property
    def failed(self) -> bool:
        return self.kind in FAILURES

    @property
    def cause(self) -> str:
        return str(self.origin)


def outcome_of(options: Options, run: TaskRun) -> ExampleOutcome:
    read = WORLD_OPTIONS.union(*(note.names for note in run.notes if isinstance(note, OptionsRead)))
    options = {name: value for name, value in options.items() if name in read}
    if not run.causes:
        return ExampleOutcome(options, "passed", read=read)
    faults = {note.rank: note for note in run.notes if isinstance(note, Fault)}
    # Which rank is heard first is chance, so the lowest speaks, unless a mismatch explains them all.
    first = run.causes[0]
    if first.kind in ("failed", "died"):
        first = min((cause for cause in run.causes if cause.rank is not None), key=lambda c: c.rank or 0)
    fault = faults.get(first.rank) if first.kind == "failed" and first.rank is not None else None
    kind, origin = (fault.kind, fault.origin) if fault else _without_exception(first)
    headline = one_line(first.headline)
    if headline.endswith(":"):  # the message begins with an empty line
        headline = f"{headline} ... {origin.what}"
    return ExampleOutcome(options, kind, origin, headline, run.evidence, read, first.facts)


def _without_exception(cause: Cause) -> tuple[Kind, Origin]:
    site = os.path.basename(cause.site)
    match cause.kind:
        case "hang":
            return "hang", Origin("stuck")
        case "slow":
            return "slow", Origin()
        case "race":  # known by its call, since what first touches the tensor varies
            return "silent", Origin("race", site=cause.site)
        case "mismatch" if site:  # a rank has failed, and its clean-up called a collective
            return "crash", Origin("error", "an error", site)
        case "mismatch":
            return "hang", Origin("mismatch")
        case "died" if cause.exit_code is not None:
            return "crash", Origin("death", f"died: {ending(cause.exit_code)}", site)
    return "crash", Origin("other", cause.kind)
