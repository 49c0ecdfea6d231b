"""Gets each test its ranks: a fresh crew, one forked ahead of time, or a shared one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Protocol

from distrepro._pytest.supervisor_side.program import Zygotes
from distrepro.ranks.cluster import gpus
from distrepro.ranks.supervisor.world import Crew, Shape, start_crew


class Site(Protocol):
    """Where ranks run."""

    @property
    def usual_size(self) -> int: ...

    def backend(self, requested: str, world_size: int) -> str: ...

    def refusal(self, world_size: int) -> str | None:
        """Why so many ranks cannot run here."""

    def start(self, shape: Shape, files: Sequence[str]) -> Crew: ...


class ThisMachine:
    usual_size = 2

    def __init__(
        self, zygotes: Zygotes, note: Callable[[str], None], announce: Callable[[str], None]
    ) -> None:
        self._zygotes, self._note, self._announce = zygotes, note, announce

    def backend(self, requested: str, world_size: int) -> str:
        return gpus.choose_backend(sys.executable, requested, world_size, self._note)

    def refusal(self, world_size: int) -> None:
        return None

    def start(self, shape: Shape, files: Sequence[str]) -> Crew:
        return start_crew(*self._zygotes.ready(shape.framework, files), shape, self._announce)


class Crews:
    def __init__(self, site: Site, zygotes: Zygotes, tear_down: Callable[[Crew], None]) -> None:
        self.site = site
        self._zygotes = zygotes
        self._tear_down = tear_down
        self._spare: Crew | None = None
        self._shared: dict[Shape, Crew] = {}

    def take(self, shape: Shape, shared: bool, file: str) -> Crew:
        """The crew is the caller's to close, or to `keep`."""
        if shared and (crew := _if_sound(self._shared.pop(shape, None), shape)):
            return crew
        spare, self._spare = self._spare, None
        if crew := _if_sound(spare, shape):
            return crew
        if shape.backend == "nccl":
            self.free_gpus()
        return self.site.start(shape, () if shared else [file])

    def free_gpus(self) -> None:
        """Or this process could wait for ever for the GPUs that its own shared ranks hold."""
        self.retire_shared(lambda held: held.backend == "nccl")

    def keep(self, crew: Crew) -> None:
        self._shared[crew.shape] = crew

    def start_spare(self, shape: Shape) -> None:
        """The next test's ranks join their group while this test runs."""
        if shape.backend != "nccl" and not self._spare and self._zygotes.can_fork_at_once(shape.framework):
            self._spare = self.site.start(shape, ())

    def retire_shared(self, chosen: Callable[[Shape], bool] = lambda shape: True) -> None:
        for shape in list(filter(chosen, self._shared)):
            if crew := _if_sound(self._shared.pop(shape), shape):
                try:
                    self._tear_down(crew)
                finally:
                    crew.close()

    def close(self) -> None:
        for crew in filter(None, [self._spare, *self._shared.values()]):
            crew.close()
        self._spare, self._shared = None, {}


def _if_sound(crew: Crew | None, shape: Shape) -> Crew | None:
    """A crew that has been idle may have lost a rank meanwhile."""
    if crew and (
        crew.shape != shape or any(m["kind"] in ("exit", "lost", "failed") for _, m in crew.events(0))
    ):
        crew.close()
        return None
    return crew
