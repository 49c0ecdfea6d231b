"""Runs one hunt's examples on one installation, each on fresh ranks."""

from collections.abc import Callable, Sequence

from distrepro.cases.model import CaseFile
from distrepro.errors import UserError
from distrepro.hunting.catalog import HuntFile
from distrepro.hunting.example import CHECK_RACES, DEVICES, RANKS, Option, Options
from distrepro.hunting.outcomes import ExampleOutcome, outcome_of
from distrepro.hunting.tasks import Prepare, Prepared, RunExample
from distrepro.installation.dependencies import unmet, worth_naming
from distrepro.installation.inspection import Built, Examine
from distrepro.installation.runner import RanOtherCode, Runner
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_RANKS
from distrepro.ranks.supervisor.supervision import Rules
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.text import one_line
from distrepro.world_config import WorldConfig

BACKEND = "gloo"


class CannotRun(UserError):
    """The hunt's ranks do not start here, which says nothing of any example."""


class NotInstalled(CannotRun):
    pass


class Stopped(Exception):
    """The runner was cancelled before the example had ended."""


class ExampleRunner(Runner):
    """Once it has loaded its hunt, any number of threads may call `run`."""

    def __init__(self, hunt: HuntFile, note: Callable[[str], None]) -> None:
        super().__init__(RunExample.__module__, "auto", note)
        self._hunt = hunt

    def load(self, interpreter: Interpreter, built: Built | None = None) -> None:
        hunt = self._hunt
        needed = [name for name in (hunt.framework, *hunt.requires) if name]
        names = worth_naming(hunt.package, needed, built)
        question = Examine(hunt.package, names, imports=[hunt.module], built=built)
        self._installation = self.examine(interpreter, question, hunt.framework, BACKEND)
        self.facts = facts = self._installation.facts
        missing = [hunt.package] if facts.state == "not-installed" else []
        missing += unmet([name for name in needed if name != hunt.package], facts)
        if missing:
            raise NotInstalled(f"it needs {' and '.join(missing)}")
        if facts.state != "ready":
            raise CannotRun(facts.error)
        prepared: Prepared = self._installation.ask(Prepare(hunt.module))
        self.space = {name: Option(*each.pop("values"), **each) for name, each in prepared.options.items()}
        reader = self._installation.reader_of_port()
        self.runs_side_by_side = reader is None
        if reader:
            self.note(
                f"examples run one at a time, which is slower, since {reader} reads MASTER_PORT at import"
            )

    def run(self, options: Options, seconds: float, fixes: Sequence[CaseFile] = ()) -> ExampleOutcome:
        """`seconds` is the time after which the example counts as hung."""
        values = {name: option.values[0] for name, option in self.space.items()} | dict(options)
        size, races = int(str(values.get(RANKS, DEFAULT_RANKS))), bool(values.get(CHECK_RACES))
        devices = int(str(values.get(DEVICES, 1)))
        config = WorldConfig(size, self._hunt.framework, BACKEND, devices, check_races=races)
        paths = {case.id: str(case.path) if case.fix == "own" else "" for case in fixes}
        # A failed rank is ended at once, so its peers need not wait for it until the time is up.
        rules = Rules(seconds, release_peers=True)
        try:
            run = self._installation.run(RunExample(self._hunt.module, options, paths), config, rules)
        except (RanOtherCode, UserError, ZygoteLost, OSError) as error:
            raise Stopped if self.pool.cancelled else CannotRun(str(error)) from error
        if self.pool.cancelled:
            raise Stopped
        if run.causes and run.causes[0].phase == "start":
            if not fixes:
                raise CannotRun(f"its ranks do not start: {run.reason}")
            self.note(f"a fix cannot be applied, so a known bug may go unmarked: {one_line(run.reason)}")
        return outcome_of(options, run)
