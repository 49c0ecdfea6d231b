"""What an installation's zygotes and ranks run. A module of tasks imports these two entry points."""

import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, field

from distrepro.installation.inputs import InputWatch
from distrepro.installation.origins import OriginWatch, Places
from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.forking import bytecode, fork_safety
from distrepro.ranks.worker.forking.zygote import serve
from distrepro.ranks.worker.messages import Done, Task
from distrepro.ranks.worker.rank import RankProcess


class PackageTask(Task):
    """A subclass says what the ranks do. `Installation.run` fills these fields in."""

    _: KW_ONLY
    package: str = ""
    places: Places = field(default_factory=dict)
    known_inputs: Sequence[str] | None = None  # any other file that it reads is reported; None: none is

    def run(self, process: RankProcess, origins: OriginWatch) -> None:
        """Tells the supervisor when it has `Started`, and of any exception."""
        raise NotImplementedError


def run_zygote(channel: Channel, lifeline: int) -> None:
    fork_safety.watch_imports()
    undo = bytecode.compile_in_turn()
    process = serve(channel, lifeline, lambda question: question.answer())
    undo()
    run_rank(process)


def run_rank(process: RankProcess) -> None:
    for task in process.tasks():
        assert isinstance(task, PackageTask)
        # Not `tell`: what a process that the task has forked imports counts too.
        if task.known_inputs is not None:
            InputWatch(task.known_inputs, process.channel.send).start()
        origins = OriginWatch(task.places, process.channel.send)
        sys.meta_path.insert(0, origins)
        task.run(process, origins)
        process.finish(Done("passed"))
