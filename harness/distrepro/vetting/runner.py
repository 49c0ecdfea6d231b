"""Runs a script by a plan, and records what its ranks say."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from distrepro.errors import UserError
from distrepro.frameworks.records import PACKAGES
from distrepro.installation.inspection import Built, Examine
from distrepro.installation.runner import RanOtherCode, Runner, TaskRun
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.supervisor.output import KeptOutput
from distrepro.ranks.supervisor.supervision import Rules, Watcher
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_handle import Program, ZygoteLost
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Called, Note, Output
from distrepro.text import count
from distrepro.vetting import memory, notes, tasks
from distrepro.vetting.plan import Plan
from distrepro.vetting.recording import Call, Ending, Recording
from distrepro.vetting.sandbox.views import Views
from distrepro.vetting.script import Script
from distrepro.world_config import WorldConfig

_MEMORY_EVERY = 0.1  # seconds
_PROGRESS_EVERY = 10.0
_OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE")


@dataclass(frozen=True)
class Settings:
    interpreter: Interpreter
    ranks: int
    seconds: float
    memory: int | None  # in bytes
    network: bool


class StartsOwnRanks(Exception):
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks


class _Over(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class _Recorder(Watcher):
    def __init__(self, ranks: int, is_too_large: Callable[[], bool], note: Callable[[str], None]) -> None:
        self.said: list[list[Note]] = [[] for _ in range(ranks)]
        self.notes_of_calls: dict[int, notes.Collective] = {}  # by the id of a `Called`
        self.output, self.errors = KeptOutput(), KeptOutput()
        self._calls: list[Called] = []  # so that no id is used twice
        self._is_too_large, self._note = is_too_large, note
        self._measured_at = self._began = self._spoke_at = time.monotonic()

    def see(self, world: World, rank: int, message: Message) -> None:
        own = self.said[rank]
        if isinstance(message, notes.StartsOwnRanks):
            raise StartsOwnRanks(message.world_size)
        if isinstance(message, notes.LauncherEnded):
            raise _Over("whole")
        if isinstance(message, Note):
            own.append(message)
        elif isinstance(message, Called) and own and isinstance(own[-1], notes.Collective):
            self._calls.append(message)
            self.notes_of_calls[id(message)] = own[-1]
        elif isinstance(message, Output) and rank == 0 and message.stream != "stack":
            (self.output if message.stream == "stdout" else self.errors).add(message.data)

    def idle(self, world: World) -> None:
        now = time.monotonic()
        if now - self._measured_at > _MEMORY_EVERY:
            if self._is_too_large():
                raise _Over("out of memory")
            self._measured_at = time.monotonic()
        if now - self._spoke_at > _PROGRESS_EVERY:
            self._spoke_at, steps = now, sum(isinstance(each, notes.Step) for each in self.said[0])
            self._note(f"  {count(steps, 'step')} after {now - self._began:.0f} s")


class ScriptRunner(Runner):
    def __init__(self, settings: Settings, views: Views | None, note: Callable[[str], None]) -> None:
        super().__init__(tasks.__name__, "auto", note, settings.ranks)
        self.settings, self.progress, self._views = settings, note, views
        self._view: str | None = None  # of the latest run
        self._preloaded: list[str] = []
        self._imported: Sequence[str] = ()  # by the latest run

    def start(self, script: Script) -> None:
        self.progress(f"starting {count(self.settings.ranks, 'rank')}")
        interpreter = replace(
            self.settings.interpreter, paths=(script.folder, *self.settings.interpreter.paths)
        )
        question = Examine("torch", (), imports=["torch._dynamo", *tasks.NEED_TORCH])
        try:
            self._installation = self.examine(interpreter, question, None, "gloo")
            facts = self._installation.facts
            if facts.state != "ready":
                problem = facts.error or "torch is not installed"
                raise UserError(
                    f"{interpreter.python}: {problem}. Name the script's environment with --python."
                )
            self._imported = script.libraries()
        except ZygoteLost as error:
            raise UserError(str(error)) from error

    def _program(self, interpreter: Interpreter, package: str, backend: str, built: Built | None) -> Program:
        variables = {name: value for each in PACKAGES for name, value in each.variables_for(backend).items()}
        del variables["ACCELERATE_USE_CPU"]  # it would turn off FSDP and DeepSpeed
        for name in _OFFLINE if self.settings.network else ():
            del variables[name]
        # Hooks cannot see into TorchScript.
        variables |= {"PYTORCH_JIT": "0", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        return replace(super()._program(interpreter, package, backend, built), environment=variables)

    def run(self, script: Script, plan: Plan) -> Recording:
        views = self._views
        if views and not plan.keeps_files:
            if self._view:
                views.drop(self._view)
            self._view = views.new()
        task = tasks.RunScript(**vars(script), plan=plan, view=self._view)
        recorder = _Recorder(plan.ranks, self._is_too_large, self.progress)
        seconds = min(plan.seconds or self.settings.seconds, self.settings.seconds)
        try:
            self._preload()
            outcome = self._installation.run(
                task, WorldConfig(plan.ranks, None), Rules(seconds), watcher=recorder
            )
            said = (each for each in recorder.said[0] if isinstance(each, notes.Imported))
            self._imported = next((each.names for each in said), ())
            return _recording(plan, recorder, outcome)
        except _Over as over:
            return Recording(plan, recorder.said, over.ending, _printed(recorder))
        except (RanOtherCode, ZygoteLost) as error:
            raise UserError(str(error)) from error

    def _preload(self) -> None:
        """All names each time, since a zygote that starts later gets only the latest question."""
        if new := [name for name in self._imported if name not in self._preloaded]:
            self._preloaded += new
            self._installation.ask(tasks.Preload(self._preloaded))

    def _is_too_large(self) -> bool:
        limit = self.settings.memory
        return limit is not None and memory.exceeds(
            limit - (self._views.bytes_written() if self._views else 0)
        )


def _printed(recorder: _Recorder) -> str:
    tracked = [each.text for each in recorder.said[0] if isinstance(each, notes.Tracked)]
    return "\n".join([recorder.output.text(), recorder.errors.text(), *tracked])


def _recording(plan: Plan, recorder: _Recorder, outcome: TaskRun) -> Recording:
    assert outcome.transcript
    said, transcript = recorder.said, outcome.transcript
    ends = [note for own in said for note in own if isinstance(note, notes.Ended)]
    found = Recording(plan, said, "whole", _printed(recorder), outcome.evidence)
    was_stopped = any(not each.is_whole for each in ends) and not transcript.faulty
    mismatch = transcript.calls.mismatch()
    if not outcome.causes or (was_stopped and not mismatch):  # one that we stopped may leave a peer waiting
        return replace(found, ending="stopped" if was_stopped else "whole", failure="")
    failed = [rank for rank in transcript.culprits() if transcript.ranks[rank].failure]
    if not (mismatch or transcript.faulty) and (transcript.deadlock or ends):
        mismatch = next(iter(transcript.calls.unpaired()), None)
    # Calls that differ make gloo raise, on the ranks that made them.
    if mismatch and all(rank in mismatch.calls and not mismatch.calls[rank].handling for rank in failed):
        # A rank that is missing from this group may be waiting in another.
        elsewhere = {rank: each.call for rank in range(plan.ranks) for each in transcript.calls.pending(rank)}
        calls = [mismatch.calls.get(rank) or elsewhere.get(rank) for rank in range(plan.ranks)]
        unpaired = [Call(call.text, recorder.notes_of_calls[id(call)]) if call else None for call in calls]
        return replace(found, ending="stuck", unpaired=unpaired)
    if transcript.deadlock:
        return replace(found, ending="stuck")
    endings: dict[str, Ending] = {"slow": "slow", "hang": "silent"}
    return replace(found, ending=endings.get(outcome.causes[0].kind, "crashed"))
