"""The program of a hunt's zygotes and ranks. It runs in the Python under test, on the standard library."""

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import distrepro_fixes
from distrepro import frameworks
from distrepro.cases import inspection
from distrepro.cases.installed import module_names
from distrepro.cases.origins import OriginWatch, Places
from distrepro.cases.rank_program import load_case_file
from distrepro.hunting.example import Example, Options, Value
from distrepro.hunting.faults import Fault, classify
from distrepro.ranks.worker import current_task, fork_safety
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.messages import Done, Note, Started, Task
from distrepro.ranks.worker.rank import RankProcess
from distrepro.ranks.worker.zygote import import_if_possible, serve
from distrepro_fixes._applying import NotApplied


class Description(Message):
    """The reply to an `Examine` whose one import is a hunt's module."""

    installation: inspection.Installation
    options: Mapping[str, tuple[Sequence[Value], Mapping[str, Any]]]  # the arguments of each `Option`
    preload: Sequence[str]


class RunExample(Task):
    package: str
    module: str
    options: Options
    fixes: Mapping[str, str]  # by case id, the case's file if it has its own fix, and else ""
    places: Places


class OptionsRead(Note):
    names: Sequence[str]


def run_zygote(channel: Channel, lifeline: int) -> None:
    fork_safety.watch_imports()
    run_rank(serve(channel, lifeline, _describe))


def _describe(question: inspection.Examine) -> Description:
    installation = inspection.examine(question)
    if installation.state != "ready":
        return Description(installation, {}, ())
    hunt = sys.modules[question.imports[0]]
    options = {
        name: (option.values, {"main": option.main, "chance": option.chance, "setting": option.setting})
        for name, option in hunt.OPTIONS.items()
    }
    preload = [*frameworks.package(question.package).preload, *getattr(hunt, "PRELOAD", ())]
    if warm_up := getattr(hunt, "warm_up", None):
        import_if_possible(preload)
        warm_up()
    return Description(installation, options, preload)


def run_rank(process: RankProcess) -> None:
    for task in process.tasks():
        assert isinstance(task, RunExample)
        _run_example(task, process)
        process.finish(Done("passed"))


def _run_example(task: RunExample, process: RankProcess) -> None:
    sys.meta_path.insert(0, OriginWatch(task.places, process.channel.send))
    with process.failing_to_start():
        if start := frameworks.package(task.package).start:
            start()
        for case_id, path in task.fixes.items():
            if path:
                load_case_file(Path(path)).fix()
            else:
                with contextlib.suppress(NotApplied):  # it neither mends nor harms the example
                    distrepro_fixes.apply(case_id)
        hunt = importlib.import_module(task.module)
    assert current_task.running
    rank, world_size = process.config.rank, process.config.world_size
    folder = current_task.running.shared_folder

    def on_read(name: str) -> None:
        if name in task.options:  # at once, since shrinking needs it even if the rank dies or hangs
            process.tell(OptionsRead([name]))

    example = Example(hunt.OPTIONS, task.options, rank, world_size, folder, on_read)
    process.tell(Started())
    try:
        try:
            hunt.run(example)
        finally:
            process.tell(OptionsRead(list(example.read)))
    except BaseException as error:
        names = module_names(task.package)
        own = {root: paths for root, paths in task.places.items() if root.partition(".")[0] in names}
        kind, origin = classify(
            error, os.path.dirname(str(hunt.__file__)), own, getattr(hunt, "REFUSALS", "")
        )
        process.tell(Fault(rank, kind, origin))
        process.report_exception(error, "call")
