"""The supervisor's handle on a zygote."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrepro.errors import UserError
from distrepro.ranks.limits import START_TIMEOUT
from distrepro.ranks.supervisor.stacks import without_runner_frames
from distrepro.ranks.supervisor.wording import ending
from distrepro.ranks.worker import entry, processes
from distrepro.ranks.worker.channel import Channel, Message

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork
BARE_PROGRAM = "distrepro.ranks.worker.zygote"

_OWN_PACKAGES = ("distrepro", "distrepro_fixes", "distrepro_repros")
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_HASH_SEED = str(random.SystemRandom().randrange(1, 2**32))


class ZygoteLost(Exception):
    """The zygote ended, or did not answer. The message opens with the cause."""


@dataclass(frozen=True)
class Program:
    """What a fresh interpreter runs: `zygote` or `rank` of a module, with `settings`."""

    python: str
    module: str
    paths: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None

    def start_message(self) -> dict[str, Any]:
        return {**self.settings, "program": self.module, "paths": list(self.paths)}

    def full_environment(self) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in (*_LAUNCHER_VARIABLES, "PYTEST_CURRENT_TEST")
            and not name.startswith("TORCHELASTIC_")
        }
        defaults = {
            "OMP_NUM_THREADS": "1",  # as torchrun does; it also keeps a fork safe
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual `cuda.is_available()` spoils CUDA for forks
            "PYTHONHASHSEED": _HASH_SEED,  # fresh ranks must agree on the order of a set of parameters
        }
        return {**defaults, **inherited, **self.environment}


class Zygote:
    """A process that has done the imports, and from which ranks start. It works until `close`."""

    def __init__(self, program: Program, parent: Zygote | None = None) -> None:
        """With a `parent`, it is a fork of that one with the program's paths put in front."""
        self.program = program
        self._process: subprocess.Popen[bytes] | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        lifeline, self._lifeline = os.pipe()
        self._closed = False
        self._answered_at = 0  # in its output: what it printed before then did it no harm
        try:
            fds = [theirs.fileno(), lifeline]
            if parent:
                parent.channel.send("nest", [*fds, *[self._output.fileno()] * 2], paths=list(program.paths))
            else:
                self._launch(fds)
        except OSError as error:
            self.close()
            raise UserError(f"cannot start {program.python}: {error.strerror}") from error
        finally:
            theirs.close()
            os.close(lifeline)

    def _launch(self, fds: list[int]) -> None:
        self._process = subprocess.Popen(
            entry.command(self.program.python, _package_folders(), "zygote", fds),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=fds,
            start_new_session=True,  # a signal to the supervisor's group must leave it alive to clean up
            env=self.program.full_environment(),
            cwd=self.program.folder,
        )
        self.channel.send("start", **self.program.start_message())

    def ask(self, **question: Any) -> Message:
        """Have it import (`preload`, under `environment`) and answer. `unsafe` says why not to fork."""
        self.channel.send("ask", **question)
        deadline = time.monotonic() + START_TIMEOUT
        while not self.channel.inbox:
            if not processes.is_readable(self.channel.fileno(), max(0, deadline - time.monotonic())):
                raise ZygoteLost(f"hang: imports took more than {START_TIMEOUT:g} s{self._last_output()}")
            if not self.channel.read():
                break
        if self.channel.inbox and self.channel.inbox[0]["kind"] == "answer":
            self._answered_at = os.fstat(self._output.fileno()).st_size
            return self.channel.inbox.popleft()
        raise ZygoteLost(self.cause_of_death())

    def is_alive(self) -> bool:
        """Unless asked, it says nothing while it lives."""
        return not (self._closed or self.channel.inbox or processes.is_readable(self.channel.fileno()))

    def cause_of_death(self) -> str:
        code = None
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = self._process.wait(2)
        elif message := self.channel.receive():
            code = message.get("code")
        how = "" if code is None else f": {ending(code)}"
        return f"the zygote died{how} (it is the process that starts the ranks){self._last_output()}"

    def _last_output(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), 2**16, max(self._answered_at, size - 2**16))
        text = without_runner_frames(tail.decode(errors="replace")).strip()[-4000:]
        return f"\n\nIts last output:\n{text}" if text else ""

    def interrupt(self) -> None:
        """Ends it from another thread."""
        self.channel.hang_up()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self.channel.close()
        os.close(self._lifeline)
        self._output.close()
        if self._process:
            try:
                self._process.wait(1.5)
            except subprocess.TimeoutExpired:
                processes.kill_group(self._process.pid)
                self._process.wait()


def _package_folders() -> dict[str, str]:
    specs = {name: importlib.util.find_spec(name) for name in _OWN_PACKAGES}
    return {name: os.path.dirname(spec.origin) for name, spec in specs.items() if spec and spec.origin}
