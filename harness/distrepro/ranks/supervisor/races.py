"""Puts the races that the ranks found into words."""

from collections.abc import Iterator, Sequence

from distrepro.ranks.supervisor.stacks import Frame, format_frames, shown
from distrepro.ranks.supervisor.transcript import Transcript
from distrepro.ranks.worker.messages import Place, Raced


def described_races(transcript: Transcript) -> Iterator[tuple[str, list[str], str]]:
    """The headline of each, the lines that follow it, and where its call was made."""
    if transcript.checks_races and all(rank.outcome == "passed" for rank in transcript.ranks):
        for waiting in transcript.calls.waiting():
            if waiting.is_transfer and len(waiting.calls) == 1:
                [(number, call)] = waiting.calls.items()
                sender, receiver = waiting.members
                missing = (
                    f"rank {receiver} never received" if number == sender else f"rank {sender} never sent"
                )
                yield f"race: rank {number} called {call.text} at {call.line}, which {missing}", [], call.line
    for rank in transcript.ranks:
        if rank.race:
            yield *_described(rank.number, rank.race, rank.hidden_folders), rank.race.call.line


def _described(number: int, race: Raced, hidden_folders: Sequence[str]) -> tuple[str, list[str]]:
    def stack(title: str, place: Place) -> list[str]:
        return [title, *format_frames(shown([Frame(*frame) for frame in place.frames], hidden_folders)), ""]

    call = f"{race.call.name} at {race.call.line}"
    headline, lines = f"race: rank {number} never waited for {call}", stack("The call:", race.call)
    if race.use:
        use = f"{race.action} with {race.use.name} at {race.use.line}"
        headline = f"race: rank {number} {use} before waiting for {call}"
        lines += stack("The use:", race.use)
    if later := race.ordered_by:
        waited = "" if later == race.use else ", and was waited for"
        lines[:0] = [
            "Only NCCL's order within a group makes this safe, and gloo has no such order: "
            f"{later.name} at {later.line} comes later in the same group{waited}.",
            "",
        ]
    return headline, lines
