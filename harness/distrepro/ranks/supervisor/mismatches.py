"""Pairs up the ranks' collectives, group by group, to find the first that differ."""

from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from distrepro.ranks.limits import MAX_UNPAIRED_CALLS
from distrepro.ranks.worker.messages import Called, Unchecked

_LEFT_OUT = {
    "all": "collectives are not compared",
    "partial": "sends, receives and the collectives of smaller groups are not compared",
    "transfers": "sends are not compared with their receives",
}


class _Group(NamedTuple):
    name: str
    members: tuple[int, ...]
    is_transfer: bool
    is_meeting: bool


@dataclass(frozen=True)
class Mismatch:
    members: tuple[int, ...]
    number: int  # of the collective in its group, from 1
    calls: dict[int, Called]  # a member that never got there has none
    is_transfer: bool


class Pending(NamedTuple):
    """A rank's latest call in a group, which cannot end before some peers have made theirs."""

    call: Called
    awaited: frozenset[int]


class CallLedger:
    """Keeps only calls that wait for their partners."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._unpaired: dict[_Group, dict[int, deque[Called]]] = {}
        self._paired: Counter[_Group] = Counter()
        self._left_out: set[str] = set()
        self.gaps: dict[str, None] = {}  # what went unchecked, and why
        self.completed = 0  # calls that every partner has made too, or whose partners are not known

    def add(self, rank: int, call: Called) -> None:
        group = _Group(call.group, tuple(call.members), call.is_transfer, call.is_meeting)
        if not (call.must_match or call.is_meeting) or not self._is_checked(group):
            self.completed += 1
            return
        queues = self._unpaired.setdefault(group, {member: deque() for member in group.members})
        if rank not in queues:
            self.completed += 1
            return
        queues[rank].append(call)
        self.completed += all(len(queue) >= len(queues[rank]) for queue in queues.values())
        if len(queues[rank]) > MAX_UNPAIRED_CALLS:
            queues.clear()
            self.gaps[
                f"a group is no longer compared, since a rank got {MAX_UNPAIRED_CALLS:,} calls ahead"
            ] = None
        elif all(queues.values()) and not _differ([queue[0] for queue in queues.values()]):
            for queue in queues.values():
                queue.popleft()
            self._paired[group] += 1

    def leave_out(self, unchecked: Unchecked) -> None:
        """From here on, and with them the calls that wait for a partner which will not be heard."""
        self.gaps[f"{_LEFT_OUT[unchecked.calls]}, since {unchecked.reason}"] = None
        self._left_out.add(unchecked.calls)
        for group, queues in self._unpaired.items():
            if not self._is_checked(group) and not _differ(_heads(queues).values()):
                queues.clear()

    def _is_checked(self, group: _Group) -> bool:
        if group.is_transfer:
            return not self._left_out
        is_whole = len(group.members) == self._world_size
        return "all" not in self._left_out and (is_whole or "partial" not in self._left_out)

    def waiting(self) -> list[Mismatch]:
        """For each group, the first call that some member has made and not all have matched."""
        return [
            Mismatch(group.members, self._paired[group] + 1, heads, group.is_transfer)
            for group, queues in self._unpaired.items()
            if not group.is_meeting and (heads := _heads(queues))
        ]

    def unpaired(self) -> list[Mismatch]:
        """The collectives among those. A rank may well have posted a transfer and gone on."""
        return [each for each in self.waiting() if not each.is_transfer]

    def pending(self, rank: int) -> list[Pending]:
        found = []
        for queues in self._unpaired.values():
            if own := queues.get(rank):
                place = len(own) - 1
                awaited = frozenset(
                    member
                    for member, queue in queues.items()
                    if len(queue) <= place or _differ([own[place], queue[place]])
                )
                if awaited:
                    found.append(Pending(own[place], awaited))
        return found

    def mismatch(self) -> Mismatch | None:
        return next((each for each in self.waiting() if _differ(each.calls.values())), None)


def _heads(queues: dict[int, deque[Called]]) -> dict[int, Called]:
    return {rank: queue[0] for rank, queue in queues.items() if queue}


def _differ(calls: Collection[Called]) -> bool:
    return len({call.must_match for call in calls}) > 1 or len({call.reduction for call in calls} - {""}) > 1
