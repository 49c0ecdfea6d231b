"""Pairs up the ranks' collectives, group by group, to find the first that differ."""

from collections import Counter, deque
from dataclasses import dataclass

from distrepro.ranks.limits import MAX_UNPAIRED_CALLS
from distrepro.ranks.worker.messages import Called

Group = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class Mismatch:
    members: tuple[int, ...]
    number: int  # of the collective in its group, from 1
    calls: dict[int, Called]  # a member that never got there has none


class CallLedger:
    """Keeps only calls that wait for their partners."""

    def __init__(self) -> None:
        self._unpaired: dict[Group, dict[int, deque[Called]]] = {}
        self._paired: Counter[Group] = Counter()

    def add(self, rank: int, call: Called) -> None:
        if not call.must_match:
            return
        group = (call.group, tuple(call.members))
        queues = self._unpaired.setdefault(group, {member: deque() for member in group[1]})
        if rank not in queues:
            return
        queues[rank].append(call)
        if len(queues[rank]) > MAX_UNPAIRED_CALLS:
            queues.clear()  # no more checks on this group
        elif all(queues.values()) and len({queue[0].must_match for queue in queues.values()}) == 1:
            for queue in queues.values():
                queue.popleft()
            self._paired[group] += 1

    def unpaired(self) -> list[Mismatch]:
        """For each group, the first collective that some member has called and not all have matched."""
        return [
            Mismatch(group[1], self._paired[group] + 1, heads)
            for group, queues in self._unpaired.items()
            if (heads := {rank: queue[0] for rank, queue in queues.items() if queue})
        ]

    def mismatch(self) -> Mismatch | None:
        differing = (m for m in self.unpaired() if len({call.must_match for call in m.calls.values()}) > 1)
        return next(differing, None)
