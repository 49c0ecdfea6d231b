"""The task that this rank is running, for code that a test calls."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn


@dataclass
class RunningTask:
    rank: int
    world_size: int
    folder: str  # the same on every rank; made on first use
    restarts: int  # how often the task has started again
    await_restart: Callable[[int | None], NoReturn]
    restarts_reached: int = 0

    def shared_folder(self) -> Path:
        path = Path(self.folder, "shared")
        path.mkdir(parents=True, exist_ok=True)
        return path


@dataclass(frozen=True)
class Restart:
    """A point in a test at which all ranks are replaced. "past": it was checked on earlier ranks."""

    stage: Literal["before", "after", "past"]
    folder: Path
    rank: int
    world_size: int
    now: Callable[[int | None], NoReturn]  # takes the number of new ranks, or None for as many as there are


running: RunningTask | None = None


def next_restart() -> Restart:
    if running is None:
        raise RuntimeError("only ranks that distrepro started can be restarted: use @pytest.mark.ranks")
    index = running.restarts_reached
    running.restarts_reached += 1
    ago = running.restarts - index
    stage: Literal["before", "after", "past"] = "before" if ago == 0 else "after" if ago == 1 else "past"
    folder = Path(running.folder, f"restart-{index}")
    return Restart(stage, folder, running.rank, running.world_size, running.await_restart)
