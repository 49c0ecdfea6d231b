"""What the ranks have said during one task, as plain data. Each kind of message has a handler."""

import re
import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from distrepro.ranks.supervisor.mismatches import CallLedger
from distrepro.ranks.supervisor.output import KeptOutput
from distrepro.ranks.supervisor.stacks import Frame, frames_of
from distrepro.ranks.worker import messages
from distrepro.ranks.worker.channel import Message

# What a rank says when a peer has gone.
_LOST_PEER = re.compile(
    r"gloo.*(connection (closed|reset|refused)|broken pipe|read error|socket (closed|unexpectedly))"
    r"|DistNetworkError|ncclRemoteError|remote process exit|coordination service|JAX distributed service",
    re.IGNORECASE,
)
WITHDRAWN = ("skipped", "xfailed")


def blames_a_peer(text: str) -> bool:
    return bool(_LOST_PEER.search(text[:4000]))


@dataclass
class RankTranscript:
    number: int
    hidden_folders: Sequence[str]  # those whose frames are left out of its stacks
    started: bool = False
    in_teardown: bool = False
    in_debugger: bool = False
    withdrawal: messages.Withdrew | None = None
    failure: messages.Failed | None = None
    race: messages.Raced | None = None
    done: messages.Done | None = None
    exit_code: int | None = None
    killed: bool = False  # by the supervisor
    last_call: messages.Called | None = None
    notes: list[messages.Note] = field(default_factory=list)
    streams: dict[str, KeptOutput] = field(default_factory=lambda: defaultdict(KeptOutput))

    @property
    def settled(self) -> bool:
        return self.done is not None or self.exit_code is not None or self.killed

    @property
    def needs_teardown(self) -> bool:
        return bool(self.done and self.done.needs_teardown and self.exit_code is None and not self.killed)

    @property
    def outcome(self) -> str:
        ending = self.withdrawal or self.done
        return ending.outcome if ending else "unfinished"

    @property
    def only_lost_a_peer(self) -> bool:
        if self.failure:
            return blames_a_peer(self.failure.summary)
        last_words = "\n".join(self.streams["stderr"].last_lines(40))
        return self.exit_code in (-signal.SIGABRT, 1) and blames_a_peer(last_words)

    def frames(self, crashed: bool = False) -> tuple[Frame, ...]:
        return frames_of(self.streams["stack"].text(), self.hidden_folders, crashed)


class Transcript:
    def __init__(
        self,
        world_size: int,
        must_exit: bool = False,
        hidden_folders: Sequence[str] = (),
        checks_races: bool = False,
    ) -> None:
        self.checks_races = checks_races
        self.ranks = [RankTranscript(number, hidden_folders) for number in range(world_size)]
        self.calls = CallLedger(world_size)
        self.faulty: list[int] = []  # ranks that failed or died, in the order that it became known
        self.lost: str | None = None  # why the ranks can no longer be reached
        self.limit: float | None = None  # a time limit that the ranks asked for
        # What the supervisor knew when it stopped waiting.
        self.deadlock: dict[int, set[int]] = {}  # by rank, the peers that it waits for in vain
        self.was_progressing = False  # the ranks were still completing collectives
        self._must_exit = must_exit

    def add(self, number: int, message: Message) -> None:
        if isinstance(message, messages.Output) or not self.ranks[number].killed:
            message.dispatch(self, self.ranks[number])

    def on_output(self, output: messages.Output, rank: RankTranscript) -> None:
        rank.streams[output.stream].add(output.data)

    def on_started(self, _: messages.Started, rank: RankTranscript) -> None:
        rank.started = True

    def on_called(self, call: messages.Called, rank: RankTranscript) -> None:
        if not (rank.failure or rank.withdrawal):  # clean-up after those pairs with nothing
            rank.last_call = call
            self.calls.add(rank.number, call)

    def on_unchecked(self, unchecked: messages.Unchecked, _: RankTranscript) -> None:
        self.calls.leave_out(unchecked)

    def on_raced(self, race: messages.Raced, rank: RankTranscript) -> None:
        if not (rank.failure or rank.withdrawal):
            rank.race = rank.race or race

    def on_failed(self, failure: messages.Failed, rank: RankTranscript) -> None:
        if not rank.failure:
            rank.failure = failure
            self.faulty.append(rank.number)

    def on_withdrew(self, withdrawal: messages.Withdrew, rank: RankTranscript) -> None:
        rank.withdrawal = rank.withdrawal or withdrawal

    def on_tearing_down(self, _: messages.TearingDown, rank: RankTranscript) -> None:
        rank.in_teardown, rank.in_debugger = True, False

    def on_debugging(self, debugging: messages.Debugging, rank: RankTranscript) -> None:
        rank.in_debugger = debugging.active

    def on_time_limit(self, limit: messages.TimeLimit, _: RankTranscript) -> None:
        self.limit = limit.seconds

    def on_done(self, done: messages.Done, rank: RankTranscript) -> None:
        if done.outcome == "failed":
            self.on_failed(messages.Failed("call", "its report of the failure did not arrive"), rank)
        rank.done, rank.in_debugger = done, False

    def on_note(self, note: messages.Note, rank: RankTranscript) -> None:
        rank.notes.append(note)

    def on_exited(self, exited: messages.Exited, rank: RankTranscript) -> None:
        rank.exit_code, rank.in_debugger = exited.code, False
        if self._must_exit and exited.code == 0 and not rank.failure:
            rank.started, rank.done = True, messages.Done("passed")
        elif rank.number not in self.faulty:
            self.faulty.append(rank.number)

    def on_lost(self, lost: messages.Lost, _: RankTranscript) -> None:
        self.lost = self.lost or lost.cause

    def culprits(self) -> list[int]:
        return [number for number in self.faulty if not self.ranks[number].only_lost_a_peer]

    def withdrawal_strands_a_peer(self) -> bool:
        """A rank waits in a collective that one which skipped will never call."""
        return any(
            self.ranks[member].withdrawal and member not in waiting.calls
            for waiting in self.calls.unpaired()
            if any(not self.ranks[caller].withdrawal for caller in waiting.calls)
            for member in waiting.members
        )
