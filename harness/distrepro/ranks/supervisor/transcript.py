"""What the ranks have said during one job, as plain data."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field

from distrepro.ranks.supervisor.mismatches import CallLedger
from distrepro.ranks.supervisor.output import KeptOutput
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
class RankRecord:
    started: bool = False
    in_teardown: bool = False
    in_debugger: bool = False
    withdrawal: Message | None = None  # it skipped or xfailed
    failure: Message | None = None
    done: Message | None = None
    exit_code: int | None = None
    killed: bool = False  # by the supervisor
    last_call: Message | None = None
    notes: list[Message] = field(default_factory=list)  # for the caller, such as pytest's reports
    streams: dict[str, KeptOutput] = field(
        default_factory=lambda: {name: KeptOutput() for name in ("stdout", "stderr", "stack")}
    )

    @property
    def settled(self) -> bool:
        return self.done is not None or self.exit_code is not None or self.killed

    @property
    def holds_fixtures(self) -> bool:
        """It is done, and has kept something for a later job that it should get the chance to end."""
        return bool(
            self.done and self.done.get("holds_fixtures") and self.exit_code is None and not self.killed
        )

    @property
    def outcome(self) -> str:
        if self.withdrawal:
            return str(self.withdrawal["outcome"])
        return str(self.done["outcome"]) if self.done else "unfinished"

    @property
    def only_lost_a_peer(self) -> bool:
        if self.failure:
            return blames_a_peer(self.failure["summary"])
        last_words = "\n".join(self.streams["stderr"].last_lines(40))
        return self.exit_code in (-signal.SIGABRT, 1) and blames_a_peer(last_words)


class Record:
    def __init__(self, world_size: int, exit_ends_job: bool = False) -> None:
        """`exit_ends_job`: exit code 0 is success, as for a script."""
        self.ranks = [RankRecord() for _ in range(world_size)]
        self.calls = CallLedger()
        self.faulty: list[int] = []  # ranks that failed or died, in the order that it became known
        self.lost: str | None = None  # why the ranks can no longer be reached
        self.limit: float | None = None  # a time limit that the ranks asked for
        self._exit_ends_job = exit_ends_job

    def add(self, number: int, message: Message) -> None:
        rank = self.ranks[number]
        if message["kind"] == "output":
            rank.streams[message["stream"]].add(message["data"])
        elif not rank.killed:
            self._add_statement(number, rank, message)

    def _add_statement(self, number: int, rank: RankRecord, message: Message) -> None:
        match message["kind"]:
            case "started":
                rank.started = True
            case "call" if not (rank.failure or rank.withdrawal):  # clean-up after those pairs with nothing
                rank.last_call = message
                self.calls.add(number, message)
            case "failed" if not rank.failure:
                rank.failure = message
                self.faulty.append(number)
            case "withdrew":
                rank.withdrawal = rank.withdrawal or message
            case "teardown":
                rank.in_teardown, rank.in_debugger = True, False
            case "debugger":
                rank.in_debugger = message["active"]
            case "limit":
                self.limit = message["seconds"]
            case "done":
                rank.done, rank.in_debugger = message, False
            case "exit" if self._exit_ends_job and message["code"] == 0 and not rank.failure:
                rank.exit_code, rank.started, rank.done = 0, True, {"outcome": "passed"}
            case "exit":
                rank.exit_code, rank.in_debugger = message["code"], False
                if number not in self.faulty:
                    self.faulty.append(number)
            case "lost":
                self.lost = self.lost or message["cause"]
            case "report" | "warning" | "quit":
                rank.notes.append(message)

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
