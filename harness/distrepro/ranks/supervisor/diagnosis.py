"""Decides what a task's transcript means. No process is touched here."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from distrepro.ranks.limits import START_TIMEOUT
from distrepro.ranks.supervisor.clean_up import is_clean_up
from distrepro.ranks.supervisor.mismatches import Mismatch
from distrepro.ranks.supervisor.races import described_races
from distrepro.ranks.supervisor.stacks import SOURCE_INDENT, Frame, format_frames
from distrepro.ranks.supervisor.transcript import WITHDRAWN, RankTranscript, Transcript
from distrepro.ranks.supervisor.wording import ending, name_ranks

# "fail": a mismatch fails the task. "explain": it is shown only when the task hangs or a rank dies.
MismatchPolicy = Literal["fail", "explain"]


@dataclass(frozen=True)
class Cause:
    kind: Literal["failed", "died", "hang", "slow", "mismatch", "race", "disagreement", "lost"]
    headline: str
    body: str = ""
    facts: str = ""  # what happened, without source lines, for callers that search it
    phase: str = "call"
    is_import_error: bool = False
    rank: int | None = None  # the one that failed or died
    # A file and a line: of a race's call, of a dead rank's last frame, or of the error behind a mismatch.
    site: str = ""
    exit_code: int | None = None  # of the rank that died

    @property
    def text(self) -> str:
        return f"{self.headline}\n\n{self.body}".rstrip()


def diagnose(
    transcript: Transcript, expired: float | None = None, on_mismatch: MismatchPolicy = "fail"
) -> list[Cause]:
    """The causes of failure, the first one first; none when the task went well on every rank.

    `expired` is how long the supervisor waited, if it gave up.
    """
    if transcript.lost:
        headline, _, body = transcript.lost.partition("\n\n")
        return [Cause("lost", headline, body, phase="start")]
    return _races(transcript) + _other_causes(transcript, expired, on_mismatch)


def observations(transcript: Transcript, expired: float | None) -> list[Cause]:
    """All that went wrong, for a task whose verdict is someone else's. Its ranks may still be running."""
    if transcript.lost:
        return diagnose(transcript)
    causes = _races(transcript) + _faults(transcript, transcript.culprits())
    if expired is not None:
        causes.append(_hang(transcript, expired))
    if not transcript.culprits():
        causes += _faults(transcript, transcript.faulty)
    all_passed = all(rank.outcome == "passed" for rank in transcript.ranks) and not transcript.faulty
    unpaired = transcript.calls.unpaired() if all_passed else []
    if mismatch := transcript.calls.mismatch() or next(iter(unpaired), None):
        causes.append(_mismatch(transcript, mismatch))
    return causes


def _races(transcript: Transcript) -> list[Cause]:
    races = described_races(transcript)
    return [replace(_described("race", headline, lines), site=site) for headline, lines, site in races]


def _other_causes(transcript: Transcript, expired: float | None, on_mismatch: MismatchPolicy) -> list[Cause]:
    faults = _faults(transcript, transcript.culprits())
    mismatch = transcript.calls.mismatch()
    is_stuck = expired is not None and not transcript.was_progressing
    stuck_or_dead = is_stuck or (faults and faults[0].kind == "died")
    if mismatch and on_mismatch == "fail":
        return [_mismatch(transcript, mismatch), *faults]
    if mismatch and stuck_or_dead:
        return [*(faults or [_hang(transcript, expired or 0)]), _mismatch(transcript, mismatch)]
    if faults:
        return faults
    outcomes = {rank.outcome for rank in transcript.ranks}
    if len(outcomes) > 1 and outcomes & {*WITHDRAWN, "restart"}:
        return [_disagreement(transcript)]
    if transcript.faulty:
        return _faults(transcript, transcript.faulty)
    if expired is not None or not all(rank.done for rank in transcript.ranks):
        return [_hang(transcript, expired or 0)]
    if on_mismatch == "fail" and outcomes == {"passed"} and (unpaired := transcript.calls.unpaired()):
        return [_mismatch(transcript, unpaired[0])]
    return []


def _faults(transcript: Transcript, numbers: list[int]) -> list[Cause]:
    def line(number: int) -> object:
        failure = transcript.ranks[number].failure
        return failure.line if failure else transcript.ranks[number].exit_code

    # Which of the ranks that fail on one line is heard first is chance, so the lowest speaks for them.
    first = min((number for number in numbers if line(number) == line(numbers[0])), default=None)
    ordered = sorted(numbers, key=lambda number: number != first)
    return [_fault(transcript.ranks[number]) for number in ordered]


def _fault(rank: RankTranscript) -> Cause:
    if failure := rank.failure:
        opening = f"rank {rank.number} failed: {failure.summary}"
        headline, facts = opening.partition("\n")[0][:2000], f"{opening}\nin {failure.callers}"
        return Cause(
            "failed", headline, failure.detail, facts, failure.phase, failure.is_import_error, rank.number
        )
    assert rank.exit_code is not None
    early = " before it had finished" if rank.exit_code == 0 else ""
    lines = []
    if frames := rank.frames(crashed=True):
        lines += ["Its stack, most recent call last:", *format_frames(frames)]
    for stream in ("stdout", "stderr"):
        if last := rank.streams[stream].last_lines():
            lines += [f"Its last {stream}:", *(f"  {line}" for line in last)]
    cause = _described("died", f"rank {rank.number} died: {ending(rank.exit_code)}{early}", lines)
    site = f"{frames[-1].file}:{frames[-1].line}" if frames else ""
    phase = "call" if rank.started else "start"
    return replace(cause, phase=phase, rank=rank.number, site=site, exit_code=rank.exit_code)


def _hang(transcript: Transcript, seconds: float) -> Cause:
    stuck = [number for number, rank in enumerate(transcript.ranks) if not rank.done]
    if not all(rank.started for rank in transcript.ranks):
        headline = f"hang: {name_ranks(stuck)} did not start within {START_TIMEOUT:g} s"
        return replace(_described("hang", headline, _whereabouts(transcript)), phase="start")
    if transcript.was_progressing:
        headline = f"too slow: the ranks were still completing collectives after {seconds:.3g} s"
        return _described("slow", f"{headline}. Allow more time", _whereabouts(transcript))
    headline = f"hang: {name_ranks(stuck)} did not finish within {seconds:.3g} s"
    if transcript.deadlock:
        headline = f"hang: {_who_waits_for_whom(transcript)}"
    cause = _described("hang", headline, _whereabouts(transcript))
    return replace(cause, is_import_error="<frozen importlib" in cause.body)


def _who_waits_for_whom(transcript: Transcript) -> str:
    awaited = set().union(*transcript.deadlock.values())
    if finished := [number for number in awaited if transcript.ranks[number].done]:
        verb = "has" if len(finished) == 1 else "have"
        return f"{name_ranks(transcript.deadlock)} cannot go on, since {name_ranks(finished)} {verb} finished"
    return f"{name_ranks(transcript.deadlock)} wait for each other in different calls"


def _whereabouts(transcript: Transcript) -> list[str]:
    unpaired = {rank: call for waiting in transcript.calls.unpaired() for rank, call in waiting.calls.items()}
    places: dict[tuple[str, tuple[Frame, ...]], list[int]] = defaultdict(list)
    for number, rank in enumerate(transcript.ranks):
        frames = () if rank.done else rank.frames()
        in_torch = bool(frames) and os.path.join("torch", "distributed", "") in frames[-1].file
        if rank.done:
            state = "finished"
        elif call := unpaired.get(number) or (rank.last_call if in_torch else None):
            state = f"waiting in {call.text}"
        elif rank.last_call:
            state = f"last called {rank.last_call.text}"
        else:
            state = "running" if frames else "gave no stack"
        if not rank.done and number in unpaired and unpaired[number].handling:
            state += f", while handling {unpaired[number].handling.splitlines()[0]}"
        places[state, frames].append(number)
    lines = []
    for (state, frames), numbers in places.items():
        lines += [f"{name_ranks(numbers)}: {state}", *format_frames(frames), ""]
    return lines


def _mismatch(transcript: Transcript, mismatch: Mismatch) -> Cause:
    callers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for member in mismatch.members:
        call = mismatch.calls.get(member)
        callers[(call.text, call.line) if call else ("nothing", "")].append(member)
    summary = "; ".join(f"{name_ranks(ranks)} called {text}" for (text, _), ranks in callers.items())
    whole = len(mismatch.members) == len(transcript.ranks)
    group = "all ranks" if whole else name_ranks(mismatch.members)
    lines = [f"Collective number {mismatch.number} in a group of {group}:"]
    if mismatch.is_transfer:
        lines = ["Transfer number {} from rank {} to rank {}:".format(mismatch.number, *mismatch.members)]
    for (text, line), ranks in callers.items():
        lines.append(f"  {name_ranks(ranks)}: {text}{f' at {line}' if line else ''}")
    has_stacks = any(rank.streams["stack"].size and not rank.done for rank in transcript.ranks)
    if has_stacks and not transcript.faulty:
        lines += ["", *_whereabouts(transcript)]
    headline = f"mismatch: {summary}"
    for number, call in sorted(mismatch.calls.items()):
        if is_clean_up(call):
            first, *rest = f"rank {number} failed: {call.handling}".splitlines()
            note = ["", "Its clean-up then called a collective that the others did not:", headline, ""]
            site = "{}:{}".format(*call.handled_at) if call.handled_at else call.line
            return replace(_described("mismatch", first, [*rest, *note, *lines]), site=site)
    for number, call in sorted(mismatch.calls.items()):
        if call.handling:
            lines += ["", f"Rank {number} made its call while handling {call.handling.splitlines()[0]}"]
    return _described("mismatch", headline, lines)


def _disagreement(transcript: Transcript) -> Cause:
    words = {"unfinished": "did not", "failed": "did not", "restart": "asked for a restart"}
    groups: dict[str, list[int]] = defaultdict(list)
    for number, rank in sorted(enumerate(transcript.ranks), key=lambda pair: not pair[1].withdrawal):
        reason = f" ({rank.withdrawal.reason})" if rank.withdrawal and rank.withdrawal.reason else ""
        groups[words.get(rank.outcome, rank.outcome) + reason].append(number)
    summary = ", but ".join(f"{name_ranks(numbers)} {what}" for what, numbers in groups.items())
    return _described("disagreement", summary, ["All ranks must end a test in the same way."])


def _described(
    kind: Literal["died", "hang", "slow", "mismatch", "race", "disagreement"], headline: str, lines: list[str]
) -> Cause:
    facts = [line for line in lines if not line.startswith(SOURCE_INDENT)]
    return Cause(kind, headline, "\n".join(lines).rstrip(), facts="\n".join([headline, *facts]))


def full_text(causes: list[Cause]) -> str:
    """The first cause in full, and a line for each of the others."""
    first, *others = causes
    if first.kind == "mismatch":
        others = []  # wrong values and aborts follow from it
    also = [
        f"Also {cause.text if cause.kind in ('mismatch', 'hang') else cause.headline}" for cause in others
    ]
    return "\n\n".join([first.text, *(["\n".join(also)] if also else [])])
