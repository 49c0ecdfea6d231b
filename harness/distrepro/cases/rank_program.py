"""The program of a case's zygote and ranks. It runs in the Python under test, on the standard library."""

import contextlib
import importlib
import importlib.util
import inspect
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import distrepro_fixes
from distrepro import frameworks
from distrepro.cases import inspection
from distrepro.cases.inputs import InputWatch
from distrepro.cases.installed import module_names
from distrepro.cases.model import NotOffered
from distrepro.cases.origins import OriginWatch, Places
from distrepro.ranks.worker import current_task, fork_safety
from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.messages import Done, Note, Started, Task, Withdrew
from distrepro.ranks.worker.rank import MAX_MESSAGE_TEXT, RankProcess
from distrepro.ranks.worker.zygote import serve


class RunStep(Task):
    case: str
    package: str
    path: str
    component: Sequence[str]
    step: str
    variant: Mapping[str, Any]
    fix: str | None  # "bundled", "own" or "replacement"
    fix_module: str
    places: Places
    known_inputs: Sequence[str] | None = None  # all other files that it reads are told; None: none is


class RunScript(Task):
    path: str
    package: str
    places: Places
    known_inputs: Sequence[str] | None = None


class ImportFailed(Note):
    """The failure that follows came from an import."""

    summary: str


def run_zygote(channel: Channel, lifeline: int) -> None:
    fork_safety.watch_imports()
    run_rank(serve(channel, lifeline, inspection.examine))


def run_rank(process: RankProcess) -> None:
    for task in process.tasks():
        task.dispatch(_Handlers(), process)
        process.finish(Done("passed"))


class _Handlers:
    def on_run_step(self, task: RunStep, process: RankProcess) -> None:
        watch = _watch(process, task)
        with process.failing_to_start(), _explained(process, watch):
            step, arguments = _load_step(process, task)
        process.tell(Started())
        try:
            with _explained(process, watch):
                step(**arguments)
                frameworks.wait_for_device(process.config)
        except NotOffered as reason:
            process.tell(Withdrew("skipped", str(reason)))
        except BaseException as error:
            process.report_exception(error, "call")

    def on_run_script(self, task: RunScript, process: RankProcess) -> None:
        """As `python script.py`, except that the rank outlives the script until its peers have finished."""
        sys.argv = [task.path]
        sys.path.insert(0, str(Path(task.path).parent))
        watch = _watch(process, task)
        for name in module_names(task.package):  # perhaps only a process that the script starts imports it
            watch.find_spec(name)
        if prepare := frameworks.package(task.package).before_script:
            prepare()
        process.tell(Started())
        try:
            with _explained(process, watch):
                runpy.run_path(task.path, run_name="__main__")
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        except BaseException as error:
            process.report_exception(error, "call")


def _watch(process: RankProcess, task: RunStep | RunScript) -> OriginWatch:
    # Not `tell`: what a process that the step has forked imports counts too.
    if task.known_inputs is not None:
        InputWatch([*task.known_inputs, task.path], process.channel.send).start()
    watch = OriginWatch(task.places, process.channel.send)
    sys.meta_path.insert(0, watch)
    return watch


@contextlib.contextmanager
def _explained(process: RankProcess, watch: OriginWatch) -> Iterator[None]:
    """Says what bears on the outcome before the outcome, after which the rank may be ended."""
    try:
        yield
    except Exception as error:
        if summary := inspection.import_failure(error):
            process.tell(ImportFailed(summary[:MAX_MESSAGE_TEXT]))
        raise
    finally:
        watch.check_imported()


def _load_step(process: RankProcess, task: RunStep) -> tuple[Any, dict[str, Any]]:
    """A bundled fix goes in first, as at the top of a script, where nothing else can have helped it."""
    component = None
    if task.fix == "replacement":
        component = importlib.import_module(task.fix_module).REPLACEMENT
    else:
        if task.fix == "bundled":
            distrepro_fixes.apply(task.case)
        if start := frameworks.package(task.package).start:
            start()
    module = load_case_file(Path(task.path))
    if task.fix == "own":
        module.fix()
    if task.component and component is None:
        component = inspection.find_component(task.package, task.component)
    step = getattr(module, task.step)
    if inspect.iscoroutinefunction(step) or inspect.isgeneratorfunction(step):
        raise TypeError(f"{task.step} must be a plain function: calling this one would run none of it")
    assert current_task.running
    offered: dict[str, Callable[[], Any]] = {
        "rank": lambda: process.config.rank,
        "world_size": lambda: process.config.world_size,
        "rank_device": lambda: frameworks.device(process.config),
        "shared_tmp_path": current_task.running.shared_folder,
        "component": lambda: component,
    }
    names = inspect.signature(step).parameters
    return step, {name: offered[name]() if name in offered else task.variant[name] for name in names}


def load_case_file(path: Path) -> Any:
    sys.path.append(str(path.parent))  # for helpers beside a team's own cases
    spec = importlib.util.spec_from_file_location(f"distrepro_case_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module
