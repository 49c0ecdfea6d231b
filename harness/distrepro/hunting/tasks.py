"""What zygotes and ranks do for a hunt. It runs in the Python under test, on the standard library."""

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import distrepro_fixes
import distrepro_hunts
from distrepro import frameworks
from distrepro.cases.tasks import load_case_file
from distrepro.hunting.example import Example, Hunt, Options
from distrepro.hunting.faults import Fault, classify
from distrepro.installation.inspection import Question
from distrepro.installation.installed import module_names
from distrepro.installation.origins import OriginWatch
from distrepro.installation.rank_program import PackageTask, run_rank, run_zygote  # noqa: F401
from distrepro.ranks.worker import current_task
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.forking.zygote import import_if_possible
from distrepro.ranks.worker.messages import Note, Started
from distrepro.ranks.worker.rank import RankProcess
from distrepro_fixes._applying import NotApplied


class Prepared(Message):
    options: Mapping[str, dict[str, Any]]  # the attributes of each `Option`


class Prepare(Question):
    module: str

    def answer(self) -> Prepared:
        hunt: Hunt = importlib.import_module(self.module).HUNT
        import_if_possible(hunt.preload)
        if hunt.warm_up:
            hunt.warm_up()
        return Prepared({name: vars(option) for name, option in hunt.options.items()})


class OptionsRead(Note):
    names: Sequence[str]


class RunExample(PackageTask):
    module: str
    options: Options
    fixes: Mapping[str, str]  # by case id, the case's file if it has its own fix, and else ""

    def run(self, process: RankProcess, origins: OriginWatch) -> None:
        def on_read(name: str) -> None:
            if name in self.options:  # at once, since shrinking needs it even if the rank dies or hangs
                process.tell(OptionsRead([name]))

        with process.failing_to_start():
            self._start_with_fixes()
            hunt: Hunt = importlib.import_module(self.module).HUNT
        here = current_task.running
        assert here
        example = Example(hunt.options, self.options, here.rank, here.world_size, here.shared_folder, on_read)
        process.tell(Started())
        try:
            try:
                hunt.run(example)
            finally:
                process.tell(OptionsRead(list(example.read)))
        except BaseException as error:
            names = module_names(self.package)
            tested = {root: paths for root, paths in self.places.items() if root.partition(".")[0] in names}
            folders = [*distrepro_hunts.__path__, os.path.dirname(str(sys.modules[self.module].__file__))]
            process.tell(Fault(here.rank, *classify(error, folders, tested, hunt.refusals)))
            process.report_exception(error, "call")

    def _start_with_fixes(self) -> None:
        if start := frameworks.package(self.package).start:
            start()
        for case_id, path in self.fixes.items():
            if path:
                load_case_file(Path(path)).fix()
            else:
                with contextlib.suppress(NotApplied):  # it neither mends nor harms the example
                    distrepro_fixes.apply(case_id)
