"""Gets each test its ranks: a fresh world, one forked ahead of time, or a shared one."""

import contextlib
from collections.abc import Callable

from distrepro._pytest.supervisor_side.program import PytestProgram
from distrepro.errors import UserError
from distrepro.ranks.cluster import Cluster
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker.messages import Failed
from distrepro.world_config import WorldConfig


class Worlds:
    def __init__(self, cluster: Cluster, program: PytestProgram, tear_down: Callable[[World], None]) -> None:
        self.cluster = cluster
        self._program = program
        self._tear_down = tear_down
        self._spare: World | None = None
        self._shared: dict[WorldConfig, World] = {}

    def take(self, config: WorldConfig, shared: bool, file: str) -> World:
        """The world is the caller's to close, or to `keep`."""
        if shared and (world := _if_sound(self._shared.pop(config, None), config)):
            return world
        spare, self._spare = self._spare, None
        if world := _if_sound(spare, config):
            return world
        if self._program.has_one_port():
            self.retire_shared()  # they may have a server there
        if config.backend == "nccl":
            self.free_gpus()
        return self._start(config, [] if shared else [file])

    def _start(self, config: WorldConfig, files: list[str]) -> World:
        return self.cluster.start_world(config, self._program.request(config, files))

    def free_gpus(self) -> None:
        """Or this process could wait for ever for the GPUs that its own shared ranks hold."""
        self.retire_shared(lambda held: held.backend == "nccl")

    def keep(self, world: World) -> None:
        self._shared[world.config] = world

    def start_spare(self, config: WorldConfig) -> None:
        """The next test's ranks join their group while this test runs."""
        if config.backend != "nccl" and not self._spare and self._program.can_fork_at_once(config):
            with contextlib.suppress(UserError):  # no room for two worlds; that test tries again, and reports
                self._spare = self._start(config, [])

    def retire_shared(self, chosen: Callable[[WorldConfig], bool] = lambda config: True) -> None:
        for config in list(filter(chosen, self._shared)):
            if world := _if_sound(self._shared.pop(config), config):
                try:
                    self._tear_down(world)
                finally:
                    world.close()

    def close(self) -> None:
        for world in filter(None, [self._spare, *self._shared.values()]):
            world.close()
        self._spare, self._shared = None, {}


def _if_sound(world: World | None, config: WorldConfig) -> World | None:
    """A world that has been idle may have lost a rank, or its zygote, meanwhile."""
    failed = world and any(isinstance(message, Failed) for _, message in world.events(0))
    if world and (world.config != config or failed or not all(handle.fds() for handle in world.handles)):
        world.close()
        return None
    return world
