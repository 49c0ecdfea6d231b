"""Gets each job its results: saved ones where there are any, else from a run in its environment."""

import functools
import queue
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Self

from distrepro.cases import conclusions
from distrepro.cases.conclusions import MAX_REASON
from distrepro.cases.model import CaseFile
from distrepro.cases.runner import CaseRunner
from distrepro.environments import subprocesses
from distrepro.environments.builder import Environment, Environments, NotBuilt
from distrepro.environments.targets import Target
from distrepro.installation.inputs import Inputs
from distrepro.matrix.jobs import Job, Subject
from distrepro.matrix.runner_pool import RunnerPool
from distrepro.matrix.saved_results import SavedResults
from distrepro.ranks.capacity import default_width, reserve_open_files
from distrepro.ranks.cluster import gpus
from distrepro.ranks.options import RankOptions
from distrepro.results.model import JUDGED, Obstacle, Result
from distrepro.text import one_line, redacted
from distrepro.versions import parse_release

MAX_JOBS = 64
_BUILDERS = 3  # threads beyond those that run cases, so that the next environments are built meanwhile

_Arrival = tuple[int, Result, bool]  # the job's number, a result, and whether it was a saved one


class Scheduler:
    """A context manager: its runners stay warm from one `run` to the next."""

    def __init__(
        self,
        options: RankOptions,
        note: Callable[[str], None],
        width: int | None = None,
        *,
        rerun: bool = False,
        with_fix: bool = True,
    ) -> None:
        self.options, self.note = options, note
        wanted = width or default_width(options.world_size)
        if (width := reserve_open_files(options.world_size, wanted)) < wanted:
            note(f"running {width} at a time, not {wanted}: `ulimit -n` allows too few open files for more")
        self._rerun, self._with_fix = rerun, with_fix
        self._spelt_right: set[str] = set()  # digests of the cases whose component some release has had
        self.environments = functools.cache(lambda indexes: Environments(indexes, note))  # by extra indexes
        self._saved = SavedResults(self.environments(()).cache, options, with_fix, note)
        self._runners = RunnerPool([CaseRunner(options, note) for _ in range(width)])
        # Unlike an executor's, these threads are daemons: one may be waiting for another process's build.
        self._threads = ThreadPool(width + _BUILDERS)
        self._arrivals: queue.SimpleQueue[_Arrival | BaseException] = queue.SimpleQueue()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed = True
        self._threads.terminate()
        subprocesses.end_running()
        self._runners.close()

    def saved(self, job: Job) -> dict[str, Result]:
        """By subject. Builds nothing and starts no rank."""
        if self._rerun:
            return {}
        job, environments = self._for_this_machine(job), self.environments(job.indexes)
        found = {}
        for kind in reversed(environments.kinds_to_try(job.target)):
            if environment := environments.built(job.target, job.recipe, kind):
                for subject in job.subjects:
                    if result := self._saved.find(subject, environment):
                        found[subject.id] = self._placed(result, job, subject, environment)
        return found

    def run(self, jobs: Sequence[Job], *, counted: bool = True) -> list[Result]:
        """One result for each subject of each job, in their order."""
        jobs = [self._for_this_machine(job) for job in jobs]
        total, done = sum(len(job.subjects) for job in jobs), 0
        found = [self.saved(job) for job in jobs]

        def show(job: Job, result: Result, was_saved: bool) -> None:
            nonlocal done
            done += 1
            count = f"[{done:>{len(str(total))}}/{total}] " if counted else ""
            self.note(f"{count}{job.target}  {_progress(result, was_saved)}")

        for number, job in enumerate(jobs):
            for result in found[number].values():
                show(job, result, was_saved=True)
            if (rest := job.without(found[number])).subjects:
                self.environments(job.indexes)  # made here, so that the threads share one
                self._threads.apply_async(self._work, (number, rest))
        while done < total:
            if isinstance(arrival := self._arrivals.get(), BaseException):
                raise arrival
            number, result, was_saved = arrival
            found[number][result.case] = result
            show(jobs[number], result, was_saved)
        ran = [(subject, found[at][subject.id]) for at, job in enumerate(jobs) for subject in job.subjects]
        self._spelt_right |= {subject.digest for subject, result in ran if result.verdict in JUDGED}
        return [self._unless_renamed(subject, result) for subject, result in ran]

    def _unless_renamed(self, subject: Subject, result: Result) -> Result:
        """A component only looks misspelt on one release if another release has it."""
        is_renamed = result.obstacle is Obstacle.COMPONENT and subject.digest in self._spelt_right
        if is_renamed and isinstance(subject, CaseFile):
            return conclusions.absent(result, subject.case.component)
        return result

    def _for_this_machine(self, job: Job) -> Job:
        backend, world_size = self.options.backend, self.options.world_size
        on_cpu = backend == "gloo" or (backend == "auto" and len(gpus.visible_devices()) < world_size)
        return replace(job, recipe=replace(job.recipe, cpu_only=on_cpu or job.recipe.framework == "jax"))

    def _work(self, number: int, job: Job) -> None:
        try:
            for result, was_saved in self._results_of(job):
                self._arrivals.put((number, result, was_saved))
        except NotBuilt as error:
            for subject in job.subjects:
                blank = Result.blank(subject.id, job.target.package, self.options.world_size, subject.digest)
                result = replace(blank, detail=error.summary, evidence=str(error), obstacle=Obstacle.BUILD)
                self._arrivals.put((number, self._placed(result, job, subject, None), False))
        except BaseException as error:  # the pool would pass on only an Exception, and `run` wait for ever
            self._arrivals.put(error)

    def _results_of(self, job: Job) -> Iterator[tuple[Result, bool]]:
        """A subject whose import fails gets the next environment. If all fail, the first failure counts."""
        done: set[str] = set()
        unimported: dict[str, Result] = {}
        for environment in self.environments(job.indexes).each_to_try(job.target, job.recipe):
            # A pruned environment may have come back with the same contents.
            saved = {name: result for name, result in self.saved(job).items() if name not in done}
            yield from ((result, True) for result in saved.values())
            done |= saved.keys()
            for result in self._run_in(environment, job.without(done)):
                if result.obstacle is Obstacle.IMPORT:
                    unimported.setdefault(result.case, result)
                else:
                    done.add(result.case)
                    yield result, False
            if self._closed or len(done) == len(job.subjects):
                return
        yield from ((result, False) for name, result in unimported.items() if name not in done)

    def _run_in(self, environment: Environment, job: Job) -> Iterator[Result]:
        python, built = environment.interpreter, environment.built
        with self._runners.lend(python.python) as runner:
            for subject in job.subjects:
                is_bundled = isinstance(subject, CaseFile) and subject.is_bundled
                inputs = None if is_bundled else Inputs([built.cache, str(subject.path)])
                raw = runner.run(subject, python, with_fix=self._with_fix, built=built, inputs=inputs)
                if self._closed:  # a cancelled run says nothing of the release
                    return
                result = self._placed(_confirmed(raw, job.target, environment), job, subject, environment)
                self._saved.keep(subject, environment, result, inputs)
                yield result

    def _is_usual(self, job: Job, environment: Environment | None) -> bool:
        """Whether the user's requirements are known to have changed nothing, as a command's pins often do."""
        if not (job.recipe.chosen and environment):
            return False
        usual = self.environments(job.indexes).built(job.target, replace(job.recipe, chosen=()))
        return usual is not None and usual.key == environment.key

    def _placed(self, result: Result, job: Job, subject: Subject, environment: Environment | None) -> Result:
        facts = {
            "dependencies": environment.note if environment else "",
            "with": "" if self._is_usual(job, environment) else shlex.join(map(redacted, job.recipe.chosen)),
        }
        ran_with = {name: text for name, text in {**result.environment, **facts}.items() if text}
        result = replace(
            result,
            version=job.target.version or (environment.version if environment else None),
            commit=job.target.commit.hash if job.target.commit else "",
            environment=ran_with,
        )
        return replace(result, command=job.command(subject, self.options, result))


def _progress(result: Result, was_saved: bool) -> str:
    line = f"{one_line(result.case)}  {result.verdict}"
    if result.fix != "none":
        line += f", fix {result.fix}"
    if result.workaround:
        line += f", workaround {result.workaround}"
    if result.verdict == "inconclusive":
        line += f": {one_line(result.detail, MAX_REASON)}"
    return f"{line} (saved)" if was_saved else line


def _confirmed(result: Result, target: Target, environment: Environment) -> Result:
    """The ranks have checked where their code came from. That place must hold the version asked for."""
    wanted = target.version or environment.version
    imported, expected = (parse_release(text) or text for text in (result.version, wanted))
    if imported == expected or result.verdict == "inconclusive":
        return result
    seen = f"{result.package} {result.version or 'of no version'}"
    detail = f"the ranks imported {seen}, not {wanted}: check the installer's overrides and constraints"
    result = replace(result, fix="none", fix_detail="", workaround="", workaround_detail="")
    return replace(result, verdict="inconclusive", detail=detail, evidence="")
