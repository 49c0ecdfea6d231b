"""This process as a rank of one run."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from distrepro.ranks.worker.messages import Done, Note
from distrepro.ranks.worker.rank import RankProcess
from distrepro.vetting.notes import Changed, Ended
from distrepro.vetting.plan import Plan

_FRAMEWORKS = {
    **{name: name for name in ("accelerate", "datasets", "deepspeed", "lightning", "torch", "torchdata")},
    **{name: name for name in ("torchmetrics", "torchtitan", "transformers")},
    "pytorch_lightning": "pytorch-lightning",
}


class RankState:
    def __init__(self, process: RankProcess, plan: Plan, folder: str) -> None:
        self.process, self.plan, self.folder = process, plan, folder
        self.pid = os.getpid()
        self.steps = 0  # of the optimizer that has made the most
        self.is_before_backward = False
        self.has_mesh = False
        self.at_end: list[Callable[[], None]] = []

    @property
    def rank(self) -> int:
        return self.process.config.rank

    @property
    def is_rank(self) -> bool:
        """A loader's worker is none."""
        return os.getpid() == self.pid

    def tell(self, note: Note) -> None:
        if self.is_rank:
            self.process.channel.send(note)

    def say(self, text: str) -> None:
        self.tell(Changed(text))

    @contextlib.contextmanager
    def running_script(self) -> Iterator[None]:
        """Reports how the user's code ends."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code not in (None, 0):
                self.fail(error)

    def fail(self, error: BaseException) -> NoReturn:
        self.process.report_exception(error, "call")
        self.end(is_whole=False)

    def end(self, is_whole: bool) -> NoReturn:
        """Nothing is unwound, so a peer that is still in its step keeps its connection."""
        for action in self.at_end:
            action()
        modules = {name: sys.modules[root] for root, name in _FRAMEWORKS.items() if root in sys.modules}
        versions = {name: str(getattr(module, "__version__", "")) for name, module in modules.items()}
        parts = {name for name in sys.modules if name.startswith("torch.distributed.")}
        if not self.has_mesh:  # torch imports it anyway
            parts.discard("torch.distributed.tensor")
        self.tell(Ended(is_whole, versions, sorted(parts)))
        self.process.finish(Done("passed"))
        self.process.wait_to_be_ended()
