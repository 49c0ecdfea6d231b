"""A world that is sent tasks ahead, and whose ranks may be several past the one that is being judged."""

import shutil
import time
from collections import Counter, defaultdict

from distrepro.ranks.supervisor.transcript import Transcript
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker import gate
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Done, Exited, Lost, Output, Started

_NAP = 0.02  # short tasks do not fill a socket's buffer in this time
_MOST_NAPS = 20
_TURNS_A_READ = 16  # nor while this many are judged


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

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        if self._turn not in self._heard:
            self._listen(seconds)
        return self._heard.pop(self._turn, [])

    def _listen(self, seconds: float) -> None:
        for rank, message in self.world.events(seconds):
            self._sort(rank, message)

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
        if self._turn + 1 not in self._heard:
            self._let_ranks_get_ahead()
        elif self._turn % _TURNS_A_READ == 0:
            self._listen(0)

    def _let_ranks_get_ahead(self) -> None:
        """Where cores are few, ranks stall each time that this process sets to work, so it does that seldom.

        A rank that starts no further task may be waiting for it, or be in a long one that has to be timed.
        """
        for _ in range(_MOST_NAPS):
            time.sleep(_NAP)
            if not all(handle.fds() and handle.channel.gather(Started()) for handle in self.handles):
                break
        for rank, handle in enumerate(self.handles):
            for message in handle.read(set()):
                self._sort(rank, message)

    def halt(self, number: int) -> None:
        """After the task with this number."""
        gate.release(self.gate, len(self.handles), number)
        shutil.rmtree(self.gate, ignore_errors=True)


def have_gone_on(transcript: Transcript) -> bool:
    """As the ranks have worked it out among themselves."""
    votes = {rank.done.vote if rank.done else gate.STOP for rank in transcript.ranks}
    return len(votes) == 1 and gate.STOP not in votes
