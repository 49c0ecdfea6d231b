"""The one policy for zygotes: which are kept running, and whether ranks are forked from them."""

import os
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from distrepro.errors import UserError
from distrepro.ranks.supervisor.zygote_handle import Program, ZygoteHandle

_CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork
# A base has the imports that programs share, and holds a few hundred megabytes. A bare zygote has none.
_MOST_HELD = {"program": 1, "base": 2, "bare": 1}
_BARE_MODULE = "distrepro.ranks.worker.zygote"


@dataclass(frozen=True)
class RankStarter:
    zygote: ZygoteHandle
    spawned: Program | None = None  # what fresh interpreters run; None where ranks are forked


class ZygotePool:
    """For one thread; only `cancel` may be called from another. `start` is auto, fork or spawn."""

    def __init__(self, start: str, note: Callable[[str], None]) -> None:
        self._start = "spawn" if start == "auto" and not _CAN_FORK else start
        self._note = note
        self._held: dict[str, list[ZygoteHandle]] = {role: [] for role in _MOST_HELD}  # oldest use first
        self._unsafe: Program | None = None
        self.cancelled = False

    def zygote(
        self, program: Program, base: Program | None = None, shared: Sequence[str] = ()
    ) -> ZygoteHandle:
        """The program's own. Where that is safe, it is a fork of `base`'s, which has imported `shared`."""

        def parent() -> ZygoteHandle | None:
            if not base or self._start == "spawn":
                return None
            zygote = self._obtain("base", base)
            answer = zygote.ask(shared, shadowed_by=list(filter(os.path.isdir, program.paths)))
            # A release that brings its own copy of something imported there needs an interpreter to itself.
            return None if answer.shadowed or answer.unsafe else zygote

        return self._obtain("program", program, parent)

    def warm_up(self, program: Program) -> ZygoteHandle:
        """Starts the zygote that `starter` will use, and does not wait for its imports."""
        return self.zygote(program) if self._forks(program) else self._bare(program)

    def starter(
        self, program: Program, preload: Collection[str], spawned: Program | None = None
    ) -> RankStarter:
        """Forks ranks that have imported `preload`, or else starts fresh interpreters that run `spawned`."""
        if self._forks(program):
            zygote = self.zygote(program)
            if not zygote.has_loaded(preload):
                zygote.ask(preload)
            if not zygote.unsafe or self._start == "fork":
                return RankStarter(zygote)
            self._note(f"ranks start as fresh interpreters, which is slower, since {zygote.unsafe}")
            self._unsafe = program
            zygote.close()  # it may be running a thread, or holding a GPU
        return self.spawner(spawned or program)

    def spawner(self, program: Program) -> RankStarter:
        zygote = self._bare(program)
        if not zygote.has_answered:
            zygote.ask()
        return RankStarter(zygote, program)

    def can_fork_at_once(self, program: Program, preload: Collection[str]) -> bool:
        held = self._held["program"]
        return self._forks(program) and any(z.program == program and z.has_loaded(preload) for z in held)

    def _forks(self, program: Program) -> bool:
        return self._start != "spawn" and program != self._unsafe

    def _bare(self, program: Program) -> ZygoteHandle:
        return self._obtain("bare", Program(program.python, _BARE_MODULE, folder=program.folder))

    def _obtain(
        self, role: str, program: Program, parent: Callable[[], ZygoteHandle | None] = lambda: None
    ) -> ZygoteHandle:
        if self.cancelled:
            raise UserError("the run was cancelled")
        held = [zygote for zygote in self._held[role] if not zygote.closed]
        found = next((zygote for zygote in held if zygote.program == program), None)
        others = [zygote for zygote in held if zygote is not found]
        # One that died before its first answer is kept, so that asking it reports the cause.
        if found and found.has_answered and not found.is_alive():
            self._note("the zygote died, and a new one was started")
            found.close()
            found = None
        while len(others) >= _MOST_HELD[role]:
            others.pop(0).close()
        self._held[role] = [*others, found or ZygoteHandle(program, parent())]
        return self._held[role][-1]

    def cancel(self) -> None:
        self.cancelled = True
        for zygote in [zygote for held in self._held.values() for zygote in held]:
            zygote.channel.hang_up()

    def close(self) -> None:
        for held in self._held.values():
            for zygote in held:
                zygote.close()
