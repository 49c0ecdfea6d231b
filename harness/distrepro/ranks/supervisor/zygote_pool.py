"""Zygotes that have a release imported, ready to fork the ranks of its cases."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distrepro import frameworks
from distrepro.errors import UserError
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.supervisor.zygote_handle import CAN_FORK, Program, Zygote
from distrepro.ranks.worker.channel import Message

_PROGRAM = "distrepro.cases.rank_program"
_MOST_WARM = 2  # each holds a few hundred megabytes

# The frameworks and their dependencies would otherwise call model hubs and cloud metadata servers.
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "DECOUPLE_GCLOUD": "TRUE",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "PYTHONOPTIMIZE": "",  # it would remove the assertions that the verdict rests on
}


def environment_for(package: str, backend: str) -> dict[str, str]:
    variables = _OFFLINE | frameworks.setting(package, "ENVIRONMENT", {})
    if backend == "gloo":
        variables |= {"CUDA_VISIBLE_DEVICES": ""} | frameworks.setting(package, "CPU_ENVIRONMENT", {})
    return dict(variables)


class Hosts:
    """Keeps one zygote with torch imported for each Python, and forks one from it for each release."""

    def __init__(self, start: str, note: Callable[[str], None]) -> None:
        self._may_fork = start == "fork" or (start == "auto" and CAN_FORK)
        self._forced = start == "fork"
        self._note = note
        self._warm: dict[tuple[str, str], Zygote] = {}
        self._current: tuple[object, Zygote] | None = None
        self._cancelled = False

    def prepare(
        self, interpreter: Interpreter, package: str, framework: str | None, backend: str, **question: Any
    ) -> tuple[Zygote, Message]:
        """A zygote that has imported the package, and what it found. It serves until the next call."""
        if self._cancelled:
            raise UserError("the run was cancelled")
        preload = list(frameworks.setting(package, "PRELOAD", ()))
        environment = environment_for(package, backend)
        key = (interpreter, package, backend)
        if not self._current or self._current[0] != key or not self._current[1].is_alive():
            self.discard()
            program = Program(interpreter.python, _PROGRAM, interpreter.paths, environment=environment)
            shared = ["torch", *(name for name in preload if name.startswith("torch."))]
            parent = self._parent(program, backend, shared) if framework == "torch" else None
            self._current = (key, Zygote(program, parent))
        zygote = self._current[1]
        facts = zygote.ask(environment=environment, package=package, **question)
        if facts["state"] == "ready" and self._may_fork and framework:
            # After the package, so that a failure here cannot change how that imports.
            facts["unsafe"] = zygote.ask(preload=[framework, *preload, "distrepro.invariants"])["unsafe"]
        return zygote, facts

    def program_for_ranks(self, zygote: Zygote, facts: Message) -> Program | None:
        """None where the ranks can be forked."""
        if self._may_fork and (self._forced or not facts["unsafe"]):
            return None
        if self._may_fork:
            self._note(f"starting ranks as fresh interpreters, which is slower: {facts['unsafe']}")
        return zygote.program

    def _parent(self, program: Program, backend: str, preload: Sequence[str]) -> Zygote | None:
        if not self._may_fork:
            return None
        key = (program.python, backend)
        parent = self._warm.pop(key, None)
        if parent and not parent.is_alive():
            parent.close()
            parent = None
        while len(self._warm) >= _MOST_WARM:
            self._warm.pop(next(iter(self._warm))).close()
        parent = parent or Zygote(replace(program, paths=(), environment=environment_for("torch", backend)))
        self._warm[key] = parent
        paths = [path for path in program.paths if os.path.isdir(path)]
        answer = parent.ask(preload=preload, shadowed_by=paths)
        # A release that brings its own copy of something imported here needs an interpreter to itself.
        return None if answer["shadowed"] or answer["unsafe"] else parent

    def discard(self) -> None:
        """After a failed import, a second try in the same process can wrongly succeed."""
        if self._current:
            self._current[1].close()
            self._current = None

    def cancel(self) -> None:
        self._cancelled = True
        for zygote in [*self._warm.values(), *([current[1]] if (current := self._current) else [])]:
            zygote.interrupt()

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def close(self) -> None:
        self.discard()
        while self._warm:
            self._warm.popitem()[1].close()
