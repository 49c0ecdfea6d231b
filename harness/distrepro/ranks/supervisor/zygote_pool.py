"""The one policy for zygotes: which are kept running, and which of them a rank is forked from.

Forks of one zygote share its hash seed and whatever its imports drew at random, which would hide the very
bugs that ranks are run for. So a zygote serves one seat: one rank of one of a test's launches. It imports
with that rank's variables, and serves the seat in every world that agrees on those that the imports read.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from distrepro.errors import UserError
from distrepro.ranks.rendezvous import LOOPBACK, rank_config, reserved_port
from distrepro.ranks.supervisor.zygote_handle import Program, Seat, ZygoteHandle, wait_for_answers
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.forking.rank_variables import OF_ONE_WORLD
from distrepro.ranks.worker.forking.zygote import serve
from distrepro.ranks.worker.messages import Answer, Ask
from distrepro.world_config import WorldConfig

_CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork
_BARE_MODULE = serve.__module__
_MOST_PROGRAMS = 4  # a case, its package, and torch on two Pythons; each holds a few hundred megabytes
_MOST_ZYGOTES = 16  # of one program, unless two launches of one world need more

Variables = Mapping[str, str]


@dataclass(frozen=True)
class RankSource:
    zygote: ZygoteHandle
    spawned: Program | None = None  # what a fresh interpreter runs; None where the rank is forked


@dataclass(frozen=True)
class RankStarter:
    # For the ranks that have these variables, in the launch of this number.
    sources: Callable[[Sequence[Variables], int], list[RankSource]]
    port: int | None = None  # one that the imports have read; a world should meet there


class ZygotePool:
    """For one thread; only `cancel` may be called from another. `start` is auto, fork or spawn.

    A program's first zygotes are the ranks of a world of `first_size`, so that an import which waits for its
    peers gets them. That is 1 where this process starts only one rank of each world.
    """

    def __init__(self, start: str, note: Callable[[str], None], first_size: int = 2) -> None:
        self._start = "spawn" if start == "auto" and not _CAN_FORK else start
        self._note, self._first_size = note, first_size
        self._held: list[ZygoteHandle] = []  # the one that was used longest ago comes first
        self._bare: ZygoteHandle | None = None  # it starts the ranks that are fresh interpreters
        self._unsafe: list[Program] = []  # their imports have done what a fork does not survive
        self._reservation = contextlib.ExitStack()
        self._port: int | None = None  # the MASTER_PORT that zygotes import with; `_reservation` holds it
        self.cancelled = False

    def ask(self, program: Program, question: Message) -> list[Answer]:
        """What the program's first zygotes reply."""
        first = self._first_variables()
        if not self._forks(program):  # no rank will come from them, so one is enough
            first = first[:1]
        return _answers(self._ready(program, first, 0, Ask(question=question)))

    def warm_up(self, program: Program) -> None:
        """Starts the zygotes that `starter` will use, and does not wait for their imports."""
        if self._forks(program):
            self._chosen(program, self._first_variables(), 0)
        else:
            self._bare_zygote(program)

    def starter(
        self, program: Program, preload: Collection[str], spawned: Program | None = None
    ) -> RankStarter:
        """For tests and tasks. Forks ranks that have imported `preload`, or else spawns `spawned`."""
        ask, spawned = Ask(list(preload)), spawned or program
        if not self._forks(program) or not self._safe(program, self._first_variables(), 0, ask):
            return self.spawner(spawned)
        port = self._port if self.reader_of_port(program) else None
        return RankStarter(partial(self._sources, program, ask, spawned), port)

    def sources_alike(
        self, program: Program, common: Sequence[str], preload: Sequence[str], size: int, launch: int
    ) -> list[RankSource]:
        """For adopted ranks, which all start with this process's environment and learn their numbers later.

        The base imports what is `common` too, so that a new environment costs only the `preload`.
        """
        ranks = [program.full_environment()] * size
        if self._forks(program):
            if program.base and None in _matched(self._zygotes(program), ranks, launch):
                self._ready(program.base, ranks, launch, Ask(common))
            if zygotes := self._safe(program, ranks, launch, Ask([*preload, *common])):
                return [RankSource(zygote) for zygote in zygotes]
        return self.spawner(program).sources(ranks, launch)

    def spawner(self, program: Program) -> RankStarter:
        """For scripts, and wherever a fork is unsafe. Every rank is a fresh interpreter."""
        zygote = self._bare_zygote(program)
        if not zygote.answer:
            zygote.ask(Ask())
            wait_for_answers([zygote])
        return RankStarter(lambda ranks, launch: [RankSource(zygote, program)] * len(ranks))

    def can_fork_at_once(self, program: Program, preload: Collection[str], world_size: int) -> bool:
        """Beside the worlds that run already, and with no wait for an import."""
        if not self._forks(program) or self.reader_of_port(program):
            return False
        ready = [zygote for zygote in self._zygotes(program) if zygote.has_loaded(preload)]
        ranks = self._variables(world_size)
        return None not in _matched(ready, ranks if self._first_size > 1 else ranks[:1], 0)

    def reader_of_port(self, program: Program) -> str | None:
        """The module that read MASTER_PORT at import, if one did."""
        readers = [answer.readers for answer in _answers(self._zygotes(program))]
        return next((each[name] for each in readers for name in OF_ONE_WORLD & each.keys()), None)

    def forget(self, program: Program) -> None:
        """Ends its zygotes, and so those that were forked from them."""
        for zygote in reversed(self._held):
            if program in zygote.program.lineage():
                zygote.close()

    def _sources(
        self, program: Program, ask: Ask, spawned: Program, ranks: Sequence[Variables], launch: int
    ) -> list[RankSource]:
        reader = self.reader_of_port(program)
        if reader and ranks[0]["MASTER_PORT"] != str(self._port) and self._start != "fork":
            self._give_up_forking(program, f"{reader} reads MASTER_PORT at import")
        elif self._forks(program) and (zygotes := self._safe(program, ranks, launch, ask)):
            return [RankSource(zygote) for zygote in zygotes]
        return self.spawner(spawned).sources(ranks, launch)

    def _safe(
        self, program: Program, ranks: Sequence[Variables], launch: int, ask: Ask
    ) -> list[ZygoteHandle] | None:
        zygotes = self._ready(program, ranks, launch, ask)
        problem = next(filter(None, (answer.unsafe for answer in _answers(zygotes))), None)
        if problem and self._start != "fork":
            self._give_up_forking(program, problem)
            return None
        return zygotes

    def _give_up_forking(self, program: Program, reason: str) -> None:
        self._note(f"ranks start as fresh interpreters, which is slower, since {reason}")
        self._unsafe = [*self._unsafe[-_MOST_PROGRAMS:], program]
        self.forget(program)  # they may be running a thread, or holding a GPU

    def _ready(
        self, program: Program, ranks: Sequence[Variables], launch: int, ask: Ask
    ) -> list[ZygoteHandle]:
        """A zygote for each rank, which has answered. They import side by side."""
        asked: list[ZygoteHandle] = []
        while True:  # again, since what an import has just read may call for more zygotes
            chosen = self._chosen(program, ranks, launch)
            due = [zygote for zygote in chosen if zygote not in asked and zygote.needs(ask)]
            if not due:
                return chosen
            # Answering a question imports the code under test, so a zygote that comes late answers it too.
            questions = [zygote.question for zygote in self._zygotes(program) if zygote.question]
            if questions and not ask.question:
                new = [zygote for zygote in due if not zygote.answer]
                self._ask_each(program, new, Ask(question=questions[0]))
            self._ask_each(program, due, ask)
            asked += due

    def _ask_each(self, program: Program, zygotes: Sequence[ZygoteHandle], ask: Ask) -> None:
        for zygote in zygotes:
            zygote.ask(ask)
        try:
            wait_for_answers(zygotes)
        except BaseException:  # also pytest-timeout's alarm: a late answer would look like a death
            self.forget(program)
            raise

    def _chosen(self, program: Program, ranks: Sequence[Variables], launch: int) -> list[ZygoteHandle]:
        self._make_room(program)
        found = _matched(self._zygotes(program), ranks, launch)
        parents: list[ZygoteHandle] = []
        if None in found:
            self._close_surplus(program, found)
            parents = self._parents(program, ranks, launch)
        chosen = []
        for rank, zygote in enumerate(found):
            if not zygote:
                parent = parents[rank] if parents else None
                zygote = ZygoteHandle(program, ranks[rank], Seat(launch, rank), parent)
                self._held.append(zygote)
            chosen.append(zygote)
        return chosen

    def _close_surplus(self, program: Program, found: Sequence[ZygoteHandle | None]) -> None:
        """Makes room for those that a world lacks. Later launches' zygotes go first, then the oldest."""
        own = self._zygotes(program)
        surplus = len(own) + found.count(None) - max(_MOST_ZYGOTES, 2 * len(found))
        idle = [
            zygote for zygote in own[self._first_size :] if zygote not in found and not zygote.is_in_use()
        ]
        idle.sort(key=lambda zygote: -zygote.seat.launch)
        for zygote in idle[: max(0, surplus)]:
            zygote.close()

    def _parents(self, program: Program, ranks: Sequence[Variables], launch: int) -> list[ZygoteHandle]:
        """The zygotes of the program's base, where it is safe to fork its own from them."""
        if not program.base or self._start == "spawn":
            return []
        own_paths = [path for path in program.paths if path not in program.base.paths and os.path.isdir(path)]
        parents = self._ready(program.base, ranks, launch, Ask(program.base.imports, own_paths))
        # A release that brings its own copy of something imported there needs an interpreter to itself.
        answers = _answers(parents)
        return [] if any(answer.unsafe or (own_paths and answer.shadowed) for answer in answers) else parents

    def _make_room(self, program: Program) -> None:
        """A program takes the place of one with the same base, and else of the one longest unused."""
        if self.cancelled:
            raise UserError("the run was cancelled")
        needed = program.lineage()
        others: list[Program] = []
        for zygote in self._held:
            if zygote.program in needed:
                self._close_if_dead(zygote)
            elif any(each.base and each.base == zygote.program.base for each in needed):
                self.forget(zygote.program)
            elif not (zygote.closed or zygote.program in others):
                others.append(zygote.program)
        for other in others[: max(0, len(others) + len(needed) - _MOST_PROGRAMS)]:
            self.forget(other)
        self._held = sorted((z for z in self._held if not z.closed), key=lambda z: z.program in needed)

    def _close_if_dead(self, zygote: ZygoteHandle) -> None:
        """One that died before its first answer is kept, so that asking it reports the cause."""
        if not zygote.closed and zygote.answer and not zygote.is_alive():
            self._note("the zygote died, and a new one was started")
            zygote.close()

    def _zygotes(self, program: Program) -> list[ZygoteHandle]:
        return [zygote for zygote in self._held if zygote.program == program and not zygote.closed]

    def _forks(self, program: Program) -> bool:
        return self._start != "spawn" and program not in self._unsafe

    def _first_variables(self) -> list[Variables]:
        return self._variables(self._first_size)

    def _variables(self, size: int) -> list[Variables]:
        if self._port is None:
            self._port, _ = self._reservation.enter_context(reserved_port(LOOPBACK, listening=False))
        world, address = WorldConfig(size), (LOOPBACK, self._port)
        return [rank_config(world, rank, address, (0, rank, size)).variables for rank in range(size)]

    def _bare_zygote(self, program: Program) -> ZygoteHandle:
        """It imports nothing, and starts only fresh interpreters."""
        if self.cancelled:
            raise UserError("the run was cancelled")
        bare = Program(program.python, _BARE_MODULE, folder=program.folder)
        if self._bare:
            self._close_if_dead(self._bare)
            if self._bare.program != bare:
                self._bare.close()
        if not self._bare or self._bare.closed:
            self._bare = ZygoteHandle(bare, {}, Seat(0, 0))
        return self._bare

    def _all(self) -> list[ZygoteHandle]:
        return [*self._held, *filter(None, [self._bare])]

    def cancel(self) -> None:
        self.cancelled = True
        for zygote in self._all():
            zygote.channel.hang_up()

    def close(self) -> None:
        for zygote in self._all():  # all at once, since each takes a moment to end
            zygote.channel.hang_up()
        for zygote in self._all():
            zygote.close()
        self._reservation.close()
        self._port = None


def _answers(zygotes: Sequence[ZygoteHandle]) -> list[Answer]:
    return [zygote.answer for zygote in zygotes if zygote.answer]


def _matched(
    zygotes: Sequence[ZygoteHandle], ranks: Sequence[Variables], launch: int
) -> list[ZygoteHandle | None]:
    """For each rank, a zygote of its seat that suits it."""
    found: list[ZygoteHandle | None] = []
    for rank, variables in enumerate(ranks):
        seated = [zygote for zygote in zygotes if zygote.seat == Seat(launch, rank)]
        found.append(next((zygote for zygote in seated if zygote.suits(variables)), None))
    return found
