"""Gets each job its results: saved ones where there are any, else from a run in its environment."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from distrepro.cases import conclusions
from distrepro.cases.conclusions import MAX_REASON
from distrepro.cases.inspection import Built
from distrepro.cases.model import CaseFile
from distrepro.cases.runner import CaseRunner, RunOptions
from distrepro.cases.script import Script
from distrepro.environments import subprocesses
from distrepro.environments.builder import Environment, Environments, Target
from distrepro.environments.requirements import name_of, parse_requirement
from distrepro.errors import UserError
from distrepro.matrix.capacity import default_width, reserve_open_files
from distrepro.matrix.jobs import Job, Subject
from distrepro.matrix.pipeline import Pipeline, Ready
from distrepro.matrix.saved_results import SavedResults
from distrepro.ranks.cluster import gpus
from distrepro.results.model import Obstacle, Result
from distrepro.text import one_line, redacted
from distrepro.versions import parse_release

MAX_JOBS = 64
_HAS_COMPONENT = ("affected", "not-affected")

_Arrival = tuple[int, Result, bool]  # the job's number, a result, and whether it was a saved one


class Scheduler:
    """A context manager: its runners stay warm from one `run` to the next."""

    def __init__(
        self,
        options: RunOptions,
        note: Callable[[str], None],
        *,
        width: int | None = None,
        rerun: bool = False,
        with_fix: bool = True,
    ) -> None:
        self.options, self.note = options, note
        wanted = width or default_width(options.world_size)
        if (width := reserve_open_files(options.world_size, wanted)) < wanted:
            note(f"running {width} at a time, not {wanted}: `ulimit -n` allows too few open files for more")
        self._rerun, self._with_fix = rerun, with_fix
        self._spelt_right: set[str] = set()  # digests of the cases whose component some release has had
        self._by_indexes: dict[tuple[str, ...], Environments] = {}
        self._saved = SavedResults(self.environments().cache, options, with_fix, note)
        self._pipeline: Pipeline[_Arrival] = Pipeline(lambda: CaseRunner(options, note), width)

    def __enter__(self) -> Scheduler:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._pipeline.closed = True
        subprocesses.end_running()
        self._pipeline.close(cancel=kind is not None)

    def environments(self, indexes: tuple[str, ...] = ()) -> Environments:
        if indexes not in self._by_indexes:
            self._by_indexes[indexes] = Environments(indexes, self.note, retry=self._rerun)
        return self._by_indexes[indexes]

    def saved(self, job: Job) -> dict[str, Result]:
        """By subject. Builds nothing and starts no rank."""
        if self._rerun:
            return {}
        job, environments = self._for_this_machine(job), self.environments(job.indexes)
        found = {}
        for kind in (*reversed(environments.fallbacks(job.target)), "usual"):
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
            fix = "" if result.fix == "none" else f", fix {result.fix}"
            fix += f", workaround {result.workaround}" if result.workaround else ""
            how = " (saved)" if was_saved else ""
            why = f": {one_line(result.detail, MAX_REASON)}" if result.verdict == "inconclusive" else ""
            self.note(f"{count}{job.target}  {one_line(result.case)}  {result.verdict}{fix}{how}{why}")

        for number, job in enumerate(jobs):
            for result in found[number].values():
                show(job, result, was_saved=True)
            if missing := tuple(subject for subject in job.subjects if subject.id not in found[number]):
                self.environments(job.indexes)  # made here, so that the threads share one
                self._pipeline.submit(partial(self._build, number, replace(job, subjects=missing)))
        while done < total:
            number, result, was_saved = self._pipeline.next_output()
            found[number][result.case] = result
            show(jobs[number], result, was_saved)
        ran = [(subject, found[at][subject.id]) for at, job in enumerate(jobs) for subject in job.subjects]
        self._spelt_right |= {subject.digest for subject, result in ran if result.verdict in _HAS_COMPONENT}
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

    def _build(self, number: int, job: Job) -> Ready[_Arrival]:
        try:
            environment = self.environments(job.indexes).build(job.target, job.recipe)
        except UserError as error:
            if not (other := next(self._other_environments(job), None)):
                failures = [(number, self._not_built(job, subject, error), False) for subject in job.subjects]
                return "", lambda _: iter(failures)
            environment = other
        return environment.interpreter.python, partial(self._try, number, job, environment)

    def _try(self, number: int, job: Job, environment: Environment, runner: CaseRunner) -> Iterator[_Arrival]:
        saved = self.saved(job)  # a pruned environment may have come back with the same contents
        yield from ((number, result, True) for result in saved.values())
        job = replace(job, subjects=tuple(subject for subject in job.subjects if subject.id not in saved))
        unimported: dict[str, Result] = {}
        for result in self._results(job, environment, runner):
            if result.obstacle is Obstacle.IMPORT:
                unimported[result.case] = result
            else:
                yield number, result, False
        tried, others = {environment.key}, self._other_environments(job)
        while unimported and (other := next(others, None)):
            if other.key in tried:
                continue
            tried.add(other.key)
            self.note(f"an import fails on {job.target}; trying the dependencies {other.note}")
            again = replace(job, subjects=tuple(s for s in job.subjects if s.id in unimported))
            for result in self._results(again, other, runner):
                if result.obstacle is not Obstacle.IMPORT:
                    del unimported[result.case]
                    yield number, result, False
        yield from ((number, result, False) for result in unimported.values())

    def _other_environments(self, job: Job) -> Iterator[Environment]:
        """Each is built only when it is asked for."""
        environments = self.environments(job.indexes)
        for kind in environments.fallbacks(job.target):
            if self._pipeline.closed:
                return
            try:
                yield environments.build(job.target, job.recipe, kind)
            except UserError as error:  # the first failure is the one that the result gives
                reason = subprocesses.summary(str(error))
                self.note(f"{job.target} cannot be tried with other dependencies: {reason}")

    def _results(self, job: Job, environment: Environment, runner: CaseRunner) -> Iterator[Result]:
        subjects = {subject.id: subject for subject in job.subjects}
        for raw in self._raw_results(job, environment, runner):
            if self._pipeline.closed:  # a cancelled run says nothing of the release
                return
            subject = subjects[raw.case]
            result = self._placed(_confirmed(raw, job.target, environment), job, subject, environment)
            self._saved.keep(subject, environment, result, runner.inputs)
            yield result

    def _raw_results(self, job: Job, environment: Environment, runner: CaseRunner) -> Iterator[Result]:
        added = [name_of(parse_requirement(text)) for text in job.recipe.chosen]
        built = Built(environment.home, str(self.environments(job.indexes).cache.root), added)
        if cases := [subject for subject in job.subjects if isinstance(subject, CaseFile)]:
            yield from runner.run(cases, environment.interpreter, with_fix=self._with_fix, built=built)
        for script in (subject for subject in job.subjects if isinstance(subject, Script)):
            yield runner.run_script(script, job.target.package, environment.interpreter, built)

    def _not_built(self, job: Job, subject: Subject, error: UserError) -> Result:
        blank = Result.blank(subject.id, job.target.package, self.options.world_size, subject.digest)
        detail = f"cannot install {job.target}: {subprocesses.summary(str(error))}"
        result = replace(blank, detail=detail, evidence=str(error), obstacle=Obstacle.BUILD)
        return self._placed(result, job, subject, None)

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
