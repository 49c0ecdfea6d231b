"""A world that is sent tasks ahead, and whose ranks may be several past the one that is being judged."""

import shutil
import time
from collections import Counter, defaultdict

from distrepro.ranks.supervisor.transcript import Transcript
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker import gate
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Done, Exited, Lost, Output

_NAP = 0.03  # waking for each message would cost more than a short task does


class Convoy(World):
    """Stands for `world` until `halt`. Its `events` are those of one task, until `advance`."""

    def __init__(self, world: World, parent_folder: str) -> None:
        super().__init__(world.config, world.handles, world._held, world.note)
        self.world = world
        self.gate = gate.make(parent_folder, len(self.handles))
        self._boundary = gate.boundary(self.gate)
        self._turn = 0
        self._turns: Counter[tuple[int, str]] = Counter()  # how far each rank's messages and output have got
        self._between_tasks: set[int] = set()
        self._heard: dict[int, list[tuple[int, Message]]] = defaultdict(list)
        self._may_nap = False

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        if self._turn not in self._heard:
            if self._may_nap:
                self._may_nap = False
                time.sleep(_NAP)
            for rank, message in self.world.events(seconds):
                self._sort(rank, message)
        return self._heard.pop(self._turn, [])

    def _sort(self, rank: int, message: Message) -> None:
        if isinstance(message, Output):
            for count, piece in enumerate(message.data.split(self._boundary)):
                self._turns[rank, message.stream] += count > 0
                if piece:
                    self._file(rank, message.stream, Output(message.stream, piece))
            return
        if rank in self._between_tasks and not isinstance(message, Exited | Lost):
            self._between_tasks.remove(rank)
            self._turns[rank, "messages"] += 1
        if isinstance(message, Done):
            self._between_tasks.add(rank)
        self._file(rank, "messages", message)

    def _file(self, rank: int, source: str, message: Message) -> None:
        self._heard[max(self._turn, self._turns[rank, source])].append((rank, message))

    def advance(self) -> None:
        self._turn += 1
        self._may_nap = True

    def halt(self, number: int) -> None:
        """After the task with this number."""
        gate.release(self.gate, len(self.handles), number)
        shutil.rmtree(self.gate, ignore_errors=True)


def have_gone_on(transcript: Transcript) -> bool:
    """As the ranks have worked it out among themselves."""
    votes = {rank.done.vote if rank.done else gate.STOP for rank in transcript.ranks}
    return len(votes) == 1 and gate.STOP not in votes
