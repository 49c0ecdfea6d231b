"""How one run of an example ended."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from distrepro.cases.verdicts import StepRun
from distrepro.hunting.example import WORLD_OPTIONS, Options
from distrepro.hunting.faults import Fault, FaultKind
from distrepro.hunting.rank_program import OptionsRead
from distrepro.ranks.supervisor.diagnosis import Cause
from distrepro.text import one_line

# "upstream" is for a hunt that guards our fixes: the example fails without them, so it says nothing of them.
Kind = Literal["passed", "hang", "upstream", FaultKind]
FAILURES: tuple[Kind, ...] = ("silent", "crash", "hang")  # the worst first
RACE = "a race with the call at "

_FRAME = re.compile(r'File "(.*)", line (\d+)')


@dataclass(frozen=True)
class Outcome:
    options: Options  # those of the example that the ranks read; the others cannot have mattered
    kind: Kind
    cause: str = ""
    detail: str = ""
    evidence: str = ""
    read: frozenset[str] = frozenset()  # also those that were left at their first value

    @property
    def failed(self) -> bool:
        return self.kind in FAILURES


def outcome_of(options: Options, run: StepRun) -> Outcome:
    read = WORLD_OPTIONS.union(*(note.names for note in run.notes if isinstance(note, OptionsRead)))
    options = {name: value for name, value in options.items() if name in read}
    if not run.causes:
        return Outcome(options, "passed", read=read)
    faults = {note.rank: note for note in run.notes if isinstance(note, Fault)}
    # Which rank is heard first is chance, so the lowest speaks, unless a mismatch explains them all.
    first = run.causes[0]
    if first.kind in ("failed", "died"):
        first = min((cause for cause in run.causes if cause.rank is not None), key=lambda c: c.rank or 0)
    fault = faults.get(first.rank) if first.kind == "failed" and first.rank is not None else None
    kind, cause = (fault.kind, fault.cause) if fault else _without_exception(first)
    return Outcome(options, kind, cause, one_line(first.headline), run.evidence, read)


def _without_exception(cause: Cause) -> tuple[Kind, str]:
    if cause.kind == "hang":
        return "hang", "the ranks do not finish"
    if cause.kind == "race":  # known by its call, since what first touches the tensor varies
        return "silent", RACE + re.findall(r" at (\S+:\d+)", cause.headline)[-1]
    if cause.headline.startswith("mismatch"):
        return "hang", "the ranks call different collectives"
    what = re.sub(r"^rank \d+ |\d+", "", cause.headline)[:80]
    frames = _FRAME.findall(cause.facts)
    return "crash", f"{what} at {os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else what
