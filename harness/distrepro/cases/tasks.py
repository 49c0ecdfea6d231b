"""What ranks do for a case or a script. It runs in the Python under test, on the standard library."""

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
from distrepro.cases.model import NotOffered
from distrepro.installation import inspection
from distrepro.installation.installed import module_names
from distrepro.installation.origins import OriginWatch
from distrepro.installation.rank_program import PackageTask, run_rank, run_zygote  # noqa: F401
from distrepro.ranks.worker import current_task
from distrepro.ranks.worker.messages import Note, Started, Withdrew
from distrepro.ranks.worker.rank import MAX_MESSAGE_TEXT, RankProcess
from distrepro.ranks.worker.watching.import_hooks import when_imported


class ImportFailed(Note):
    """The failure that follows came from an import."""

    summary: str


class RunStep(PackageTask):
    case: str
    path: str
    component: Sequence[str]
    step: str
    variant: Mapping[str, Any]
    fix: str | None  # "bundled", "own" or "replacement"
    fix_module: str

    def run(self, process: RankProcess, origins: OriginWatch) -> None:
        with process.failing_to_start(), _explained(process, origins):
            step, arguments = _load_step(process, self)
        process.tell(Started())
        try:
            with _explained(process, origins):
                step(**arguments)
                frameworks.wait_for_device(process.config)
        except NotOffered as reason:
            process.tell(Withdrew("skipped", str(reason)))
        except BaseException as error:
            process.report_exception(error, "call")


class RunScript(PackageTask):
    """As `python script.py`, except that the rank outlives the script until its peers have finished."""

    path: str

    def run(self, process: RankProcess, origins: OriginWatch) -> None:
        sys.argv = [self.path]
        sys.path.insert(0, str(Path(self.path).parent))
        for name in module_names(self.package):  # perhaps only a process that the script starts imports it
            origins.find_spec(name)
        if prepare := frameworks.package(self.package).before_script:
            prepare(when_imported)
        process.tell(Started())
        try:
            with _explained(process, origins):
                runpy.run_path(self.path, run_name="__main__")
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        except BaseException as error:
            process.report_exception(error, "call")


@contextlib.contextmanager
def _explained(process: RankProcess, origins: OriginWatch) -> Iterator[None]:
    """Says what bears on the outcome before the outcome, after which the rank may be ended."""
    try:
        yield
    except Exception as error:
        if summary := inspection.import_failure(error):
            process.tell(ImportFailed(summary[:MAX_MESSAGE_TEXT]))
        raise
    finally:
        origins.check_imported()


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
