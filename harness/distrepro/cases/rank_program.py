"""The program of a case's zygote and ranks. It runs in the Python under test, on the standard library."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import distrepro_fixes
from distrepro import frameworks
from distrepro.cases import inspection
from distrepro.cases.model import NotOffered
from distrepro.ranks.worker import current_task, fork_safety
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.rank import Seat
from distrepro.ranks.worker.zygote import serve


def zygote(channel: Channel, start: Message) -> None:
    fork_safety.watch_imports()
    rank(serve(channel, start, inspection.answer), start)


def rank(seat: Seat, start: Message) -> None:
    for job in seat.jobs():
        if "script" in job:
            _run_script(seat, job)
        else:
            _run_step(seat, job)


def _run_step(seat: Seat, job: Message) -> None:
    with seat.failing_to_start():
        step, arguments = _load_step(seat, job)
    seat.tell("started")
    try:
        step(**arguments)
        frameworks.wait_for_device(seat.place)
    except NotOffered as reason:
        seat.tell("withdrew", outcome="skipped", reason=str(reason))
    except BaseException as error:
        seat.report_exception(error, "call")
    seat.finish("passed")


def _load_step(seat: Seat, job: Message) -> tuple[Any, dict[str, Any]]:
    """A bundled fix goes in before the case's file runs, so that what the file imports is the fixed code."""
    component = None
    if job["fix"] == "replacement":
        component = importlib.import_module(job["fix_module"]).REPLACEMENT
    else:
        frameworks.setting(job["package"], "start", lambda: None)()
        if job["fix"] == "bundled":
            distrepro_fixes.apply(job["case"])
    module = _load_file(Path(job["path"]))
    if job["fix"] == "own":
        module.fix()
    if job["component"] and component is None:
        component = inspection.find_component(job["package"], job["component"])
    step = getattr(module, job["step"])
    if inspect.iscoroutinefunction(step) or inspect.isgeneratorfunction(step):
        raise TypeError(f"{job['step']} must be a plain function: calling this one would run none of it")
    assert current_task.running
    offered: dict[str, Callable[[], Any]] = {
        "rank": lambda: seat.place.rank,
        "world_size": lambda: seat.place.world_size,
        "rank_device": lambda: frameworks.device(seat.place),
        "shared_tmp_path": current_task.running.shared_folder,
        "component": lambda: component,
    }
    names = inspect.signature(step).parameters
    return step, {name: offered[name]() if name in offered else job["variant"][name] for name in names}


def _load_file(path: Path) -> Any:
    sys.path.append(str(path.parent))  # for helpers beside a team's own cases
    spec = importlib.util.spec_from_file_location(f"distrepro_case_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _run_script(seat: Seat, job: Message) -> None:
    """As `python script.py`, except that the rank outlives the script until its peers have finished too."""
    sys.argv = [job["script"]]
    sys.path.insert(0, str(Path(job["script"]).parent))
    frameworks.setting(job["package"], "before_script", lambda: None)()
    seat.tell("started")
    try:
        runpy.run_path(job["script"], run_name="__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
    except BaseException as error:
        seat.report_exception(error, "call")
    seat.finish("passed")
