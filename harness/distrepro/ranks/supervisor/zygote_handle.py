"""The supervisor's handle on a zygote."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distrepro.errors import UserError
from distrepro.ranks.capacity import check_descriptors
from distrepro.ranks.limits import START_TIMEOUT
from distrepro.ranks.rendezvous import ON_LOOPBACK
from distrepro.ranks.supervisor.stacks import without_hidden_frames
from distrepro.ranks.supervisor.wording import ending
from distrepro.ranks.worker import entry, processes
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.forking import rank_variables
from distrepro.ranks.worker.messages import Answer, Ask, Exited, Nest, Start
from distrepro.world_config import RankConfig

# These describe the supervisor's own process, and would mislead a rank.
_NOT_INHERITED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_NOT_INHERITED_PREFIXES = ("TORCHELASTIC_", "PYTEST_CURRENT_TEST")
_FDS_TO_START = 12


class ZygoteLost(Exception):
    """The zygote ended, or did not answer. The message opens with the cause."""


@dataclass(frozen=True)
class Program:
    """What a fresh interpreter runs: `run_zygote` or `run_rank` of a module."""

    python: str
    module: str
    paths: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None
    settings: Message | None = None  # the first message that the module receives
    packages: Sequence[str] = ()  # beside distrepro, those that it gets from the supervisor's installation
    hidden_folders: Sequence[str] = ()  # their frames are left out of its stacks
    name: str = ""  # keeps apart the zygotes of programs that are otherwise alike
    base: Program | None = None  # its zygotes may be forks of this one's
    imports: Sequence[str] = ()  # as a base, what its zygotes import before that
    like_torchrun: bool = True  # False: its ranks get the caller's environment as it is, and set their own

    def lineage(self) -> list[Program]:
        return [self, *(self.base.lineage() if self.base else ())]

    def opening(self, config: RankConfig | None = None) -> list[Message]:
        """What a fresh interpreter waits for."""
        return [Start(self.module, self.paths, config), *filter(None, [self.settings])]

    def package_folders(self) -> dict[str, str]:
        specs = {name: importlib.util.find_spec(name) for name in ("distrepro", *self.packages)}
        return {name: os.path.dirname(spec.origin) for name, spec in specs.items() if spec and spec.origin}

    def full_environment(self) -> dict[str, str]:
        defaults = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # the usual `is_available()` spoils CUDA for forks
        if self.like_torchrun:
            defaults["OMP_NUM_THREADS"] = "1"  # as torchrun does; it also keeps a fork safe
            inherited = {
                name: value
                for name, value in os.environ.items()
                if name not in _NOT_INHERITED and not name.startswith(_NOT_INHERITED_PREFIXES)
            }
        else:
            inherited = {**ON_LOOPBACK, **os.environ}
        filters = {"PYTHONWARNINGS": ",".join(sys.warnoptions)} if sys.warnoptions else {}  # `python -W`
        return {**defaults, **inherited, **filters, **self.environment}


class Seat(NamedTuple):
    launch: int  # how many worlds the same test has had before
    rank: int  # among those that this process starts


class ZygoteHandle:
    """A process that has done the imports, and from which ranks start. It works until `close`."""

    def __init__(
        self, program: Program, variables: Mapping[str, str], seat: Seat, parent: ZygoteHandle | None = None
    ) -> None:
        """It imports with a rank's `variables`. With a `parent`, it is a fork of that one."""
        check_descriptors(_FDS_TO_START, "starting ranks")
        self.program, self.variables, self.seat = program, variables, seat
        self.question: Message | None = None  # the latest that it was asked
        self.children: weakref.WeakSet[Channel] = weakref.WeakSet()  # to the processes that it has started
        self._process: subprocess.Popen[bytes] | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        lifeline, self._lifeline = os.pipe()
        self.closed = False
        self.answer: Answer | None = None  # its latest
        self._loaded: set[str] = set()
        self._answered_at = 0  # in its output: what it printed before then did it no harm
        try:
            fds = [theirs.fileno(), lifeline]
            if parent:
                paths = [path for path in program.paths if path not in parent.program.paths]
                fds += [self._output.fileno()] * 2
                changes = {**program.environment, **parent.changes_for(variables)}
                parent.channel.send(Nest(fds, paths, changes))
                parent.children.add(self.channel)
            else:
                self._launch(fds)
        except OSError as error:
            self.close()
            raise UserError(f"cannot start {program.python}: {error.strerror}") from error
        finally:
            theirs.close()
            os.close(lifeline)
        for message in () if parent else program.opening():  # only now would its death end the wait
            self.channel.send(message)

    def _launch(self, fds: list[int]) -> None:
        self._process = subprocess.Popen(
            entry.command(self.program.python, self.program.package_folders(), fds),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=fds,
            start_new_session=True,  # a signal to the supervisor's group must leave it alive to clean up
            env={**self.program.full_environment(), **self.variables},
            cwd=self.program.folder,
        )

    def suits(self, variables: Mapping[str, str]) -> bool:
        """Its imports would have gone the same way with these."""
        if not self.answer:
            return variables == self.variables
        changed = self.changes_for(variables).keys() - {"PYTEST_CURRENT_TEST"}
        return not any(rank_variables.is_among(name, self.answer.readers) for name in changed)

    def changes_for(self, variables: Mapping[str, str]) -> dict[str, str | None]:
        """What turns its variables into these."""
        names = {*variables, *self.variables}
        return {
            name: variables.get(name) for name in names if variables.get(name) != self.variables.get(name)
        }

    def needs(self, ask: Ask) -> bool:
        return bool(ask.question or ask.shadowed_by) or not self.has_loaded(ask.preload)

    def has_loaded(self, modules: Collection[str]) -> bool:
        return not self.closed and self.answer is not None and self._loaded.issuperset(modules)

    def ask(self, ask: Ask) -> None:
        """To be followed by `wait_for_answers`."""
        self.channel.send(ask)
        self._loaded.update(ask.preload)
        self.question = ask.question or self.question

    def take_answer(self, has_spoken: bool) -> None:
        """One that gives none is closed."""
        if not has_spoken:
            cause = f"hang: imports took more than {START_TIMEOUT:g} s{self._last_output()}"
        elif isinstance(answer := self.channel.receive(Answer, Exited), Answer):
            self._answered_at, self.answer = os.fstat(self._output.fileno()).st_size, answer
            return
        else:
            cause = self.cause_of_death(answer.code if isinstance(answer, Exited) else None)
        self.close()
        raise ZygoteLost(cause)

    def is_in_use(self) -> bool:
        """Closing it would end a rank, or another zygote."""
        return any(channel.fileno() >= 0 for channel in self.children)

    def is_alive(self) -> bool:
        """Unless asked, it says nothing while it lives."""
        return not (self.closed or self.channel.unread or processes.is_readable(self.channel.fileno()))

    def cause_of_death(self, code: int | None = None) -> str:
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = self._process.wait(2)
        elif code is None and (exited := self.channel.receive(Exited)):
            code = exited.code
        how = "" if code is None else f": {ending(code)}"
        return f"the zygote died{how} (it is the process that starts the ranks){self._last_output()}"

    def _last_output(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), 2**16, max(self._answered_at, size - 2**16))
        text = without_hidden_frames(tail.decode(errors="replace"), self.program.hidden_folders).strip()
        return f"\n\nIts last output:\n{text[-4000:]}" if text else ""

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.channel.close()
        os.close(self._lifeline)
        self._output.close()
        if self._process:
            try:
                self._process.wait(1.5)
            except subprocess.TimeoutExpired:
                processes.kill_group(self._process.pid)
                self._process.wait()


def wait_for_answers(zygotes: Sequence[ZygoteHandle]) -> None:
    """In whatever order they come, since one zygote's import may be waiting for another that has died."""
    waiting = {zygote.channel.fileno(): zygote for zygote in zygotes}
    deadline = time.monotonic() + START_TIMEOUT
    while waiting:
        poll = select.poll()
        for fd in waiting:
            poll.register(fd, select.POLLIN)
        ready = poll.poll(max(0, deadline - time.monotonic()) * 1000)
        waiting.pop(ready[0][0] if ready else min(waiting)).take_answer(bool(ready))
