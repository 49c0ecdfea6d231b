"""Decides what a job's record means. No process is touched here."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from distrepro.ranks.limits import START_TIMEOUT
from distrepro.ranks.supervisor.mismatches import Mismatch
from distrepro.ranks.supervisor.stacks import SOURCE_INDENT, Frame, format_frames, frames_of
from distrepro.ranks.supervisor.transcript import WITHDRAWN, RankRecord, Record
from distrepro.ranks.supervisor.wording import ending, name_ranks

# "fail": a mismatch fails the job. "explain": it is shown only when the job hangs or a rank dies.
MismatchPolicy = Literal["fail", "explain"]


@dataclass(frozen=True)
class Cause:
    kind: Literal["failed", "died", "hang", "mismatch", "disagreement", "lost"]
    headline: str
    body: str = ""
    rank: int | None = None
    facts: str = ""  # what happened, without source lines: a symptom is looked for here
    phase: str = "call"
    is_import_error: bool = False

    @property
    def text(self) -> str:
        return f"{self.headline}\n\n{self.body}".rstrip()


def diagnose(
    record: Record, expired: float | None = None, on_mismatch: MismatchPolicy = "fail"
) -> list[Cause]:
    """The causes of failure, the first one first; none when the job went well on every rank.

    `expired` is the time limit, if it ran out.
    """
    if record.lost:
        headline, _, body = record.lost.partition("\n\n")
        return [Cause("lost", headline, body, phase="start")]
    faults = _faults(record, record.culprits())
    mismatch = record.calls.mismatch()
    stuck_or_dead = expired is not None or (faults and faults[0].kind == "died")
    if mismatch and on_mismatch == "fail":
        return [_mismatch(record, mismatch), *faults]
    if mismatch and stuck_or_dead:
        return [*(faults or [_hang(record, expired or 0)]), _mismatch(record, mismatch)]
    if faults:
        return faults
    outcomes = {rank.outcome for rank in record.ranks}
    if len(outcomes) > 1 and outcomes & {*WITHDRAWN, "restart"}:
        return [_disagreement(record)]
    if record.faulty:
        return _faults(record, record.faulty)
    if expired is not None or not all(rank.done for rank in record.ranks):
        return [_hang(record, expired or 0)]
    if on_mismatch == "fail" and outcomes == {"passed"} and (unpaired := record.calls.unpaired()):
        return [_mismatch(record, unpaired[0])]
    return []


def _faults(record: Record, numbers: list[int]) -> list[Cause]:
    def place(number: int) -> object:
        failure = record.ranks[number].failure
        return failure["place"] if failure else record.ranks[number].exit_code

    # Which of the ranks that fail on one line is heard first is chance, so the lowest speaks for them.
    first = min((number for number in numbers if place(number) == place(numbers[0])), default=None)
    ordered = sorted(numbers, key=lambda number: number != first)
    return [_fault(number, record.ranks[number]) for number in ordered]


def _fault(number: int, rank: RankRecord) -> Cause:
    if failure := rank.failure:
        opening = f"rank {number} failed: {failure['summary']}"
        return Cause(
            "failed",
            opening.partition("\n")[0][:2000],
            failure["detail"],
            number,
            f"{opening}\nin {failure.get('callers', '')}",
            failure["phase"],
            failure.get("is_import_error", False),
        )
    assert rank.exit_code is not None
    early = " before it had finished" if rank.exit_code == 0 else ""
    lines = []
    if frames := frames_of(rank.streams["stack"].text(), crashed=True):
        lines += ["Its stack, most recent call last:", *format_frames(frames)]
    for stream in ("stdout", "stderr"):
        if last := rank.streams[stream].last_lines():
            lines += [f"Its last {stream}:", *(f"  {line}" for line in last)]
    cause = _described("died", f"rank {number} died: {ending(rank.exit_code)}{early}", lines)
    return replace(cause, rank=number, phase="call" if rank.started else "start")


def _hang(record: Record, seconds: float) -> Cause:
    stuck = [number for number, rank in enumerate(record.ranks) if not rank.done]
    if not all(rank.started for rank in record.ranks):
        headline = f"hang: {name_ranks(stuck)} did not start within {START_TIMEOUT:g} s"
        return replace(_described("hang", headline, _whereabouts(record)), phase="start")
    headline = f"hang: {name_ranks(stuck)} did not finish within {seconds:.3g} s"
    cause = _described("hang", headline, _whereabouts(record))
    return replace(cause, is_import_error="<frozen importlib" in cause.body)


def _whereabouts(record: Record) -> list[str]:
    unpaired = {rank: call for waiting in record.calls.unpaired() for rank, call in waiting.calls.items()}
    places: dict[tuple[str, tuple[Frame, ...]], list[int]] = defaultdict(list)
    for number, rank in enumerate(record.ranks):
        frames = () if rank.done else frames_of(rank.streams["stack"].text())
        in_torch = bool(frames) and os.path.join("torch", "distributed", "") in frames[-1].file
        if rank.done:
            state = "finished"
        elif call := unpaired.get(number) or (rank.last_call if in_torch else None):
            state = f"waiting in {call['text']}"
        elif rank.last_call:
            state = f"last called {rank.last_call['text']}"
        else:
            state = "running" if frames else "gave no stack"
        if not rank.done and (handling := (unpaired.get(number) or {}).get("handling")):
            state += f", while handling {handling.splitlines()[0]}"
        places[state, frames].append(number)
    lines = []
    for (state, frames), numbers in places.items():
        lines += [f"{name_ranks(numbers)}: {state}", *format_frames(frames), ""]
    return lines


def _mismatch(record: Record, mismatch: Mismatch) -> Cause:
    callers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for member in mismatch.members:
        call = mismatch.calls.get(member)
        callers[(call["text"], call["place"]) if call else ("nothing", "")].append(member)
    summary = "; ".join(f"{name_ranks(ranks)} called {text}" for (text, _), ranks in callers.items())
    whole = len(mismatch.members) == len(record.ranks)
    group = "all ranks" if whole else name_ranks(mismatch.members)
    lines = [f"Collective number {mismatch.number} in a group of {group}:"]
    for (text, place), ranks in callers.items():
        lines.append(f"  {name_ranks(ranks)}: {text}{f' at {place}' if place else ''}")
    if any(rank.streams["stack"].size and not rank.done for rank in record.ranks) and not record.faulty:
        lines += ["", *_whereabouts(record)]
    headline = f"mismatch: {summary}"
    for number, call in sorted(mismatch.calls.items()):
        if "handling" in call:
            first, *rest = f"rank {number} failed: {call['handling']}".splitlines()
            note = ["", "Its clean-up then called a collective that the others did not:", headline, ""]
            return _described("mismatch", first, [*rest, *note, *lines])
    return _described("mismatch", headline, lines)


def _disagreement(record: Record) -> Cause:
    words = {"unfinished": "did not", "failed": "did not", "restart": "asked for a restart"}
    groups: dict[str, list[int]] = defaultdict(list)
    for number, rank in sorted(enumerate(record.ranks), key=lambda pair: not pair[1].withdrawal):
        reason = f" ({rank.withdrawal['reason']})" if rank.withdrawal and rank.withdrawal["reason"] else ""
        groups[words.get(rank.outcome, rank.outcome) + reason].append(number)
    summary = ", but ".join(f"{name_ranks(numbers)} {what}" for what, numbers in groups.items())
    return _described("disagreement", summary, ["All ranks must end a test in the same way."])


def _described(
    kind: Literal["died", "hang", "mismatch", "disagreement"], headline: str, lines: list[str]
) -> Cause:
    facts = [line for line in lines if not line.startswith(SOURCE_INDENT)]
    return Cause(kind, headline, "\n".join(lines).rstrip(), facts="\n".join([headline, *facts]))


def full_text(causes: list[Cause]) -> str:
    """The first cause in full, and a line for each of the others."""
    first, *others = causes
    if first.kind == "mismatch":
        others = []  # wrong values and aborts follow from it
    also = [f"Also {cause.text if cause.kind == 'mismatch' else cause.headline}" for cause in others]
    return "\n\n".join([first.text, *(["\n".join(also)] if also else [])])
