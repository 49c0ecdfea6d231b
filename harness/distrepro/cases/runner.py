"""Runs cases, or a script, on an installation and gives their results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.requirements import Requirement

from distrepro import frameworks
from distrepro.cases import conclusions
from distrepro.cases.dependencies import unmet, worth_naming
from distrepro.cases.inputs import Inputs
from distrepro.cases.inspection import Built, Examine, Installation
from distrepro.cases.installed import module_names
from distrepro.cases.model import CaseFile
from distrepro.cases.rank_program import RunScript
from distrepro.cases.script import Script, compile_symptom
from distrepro.cases.steps import CaseSteps, RanOtherCode, Variant, run_gathering, symptom_rules
from distrepro.cases.verdicts import Judgement, Symptom, combine, judge_triggers
from distrepro.errors import UserError
from distrepro.frameworks import WorldConfig
from distrepro.ranks.cluster import gpus
from distrepro.ranks.cluster.local import start_world
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_RANKS, DEFAULT_TIMEOUT
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.supervisor.zygote_handle import Program, ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import ZygotePool
from distrepro.results.model import Obstacle, Result
from distrepro.results.recorded import load_recorded
from distrepro.results.setups import backend_of
from distrepro.text import one_line

_DECIDED = ("affected", "not-affected")


@dataclass(frozen=True)
class RunOptions:
    world_size: int = DEFAULT_RANKS
    backend: str = "auto"
    start: str = "auto"
    timeout: float | None = None
    repeat: int | None = None


class CaseRunner:
    """For one thread; only `cancel` may be called from another.

    `inputs` are the files that went into the latest result. They are gathered only for the user's own cases
    and scripts, in an environment that we built.
    """

    def __init__(self, options: RunOptions, note: Callable[[str], None]) -> None:
        self._options = options
        self._note = functools.cache(note)  # each thing is said once
        self._pool = ZygotePool(options.start, self._note)
        self.inputs: Inputs | None = None

    def __enter__(self) -> CaseRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def cancel(self) -> None:
        self._pool.cancel()

    def run(
        self,
        cases: Sequence[CaseFile],
        interpreter: Interpreter,
        *,
        with_fix: bool = True,
        built: Built | None = None,
    ) -> Iterator[Result]:
        for file in cases:
            blank = Result.blank(file.id, file.package, self._options.world_size, file.digest)
            self.inputs = Inputs([built.cache]) if built and not file.is_bundled else None
            run = functools.partial(self._run_case, blank, file, interpreter, built, with_fix)
            yield self._guarded(blank, run)

    def run_script(
        self, script: Script, package: str, interpreter: Interpreter, built: Built | None = None
    ) -> Result:
        blank = Result.blank(script.id, package, self._options.world_size, script.digest)
        self.inputs = Inputs([built.cache]) if built else None
        return self._guarded(blank, functools.partial(self._run_script, blank, script, interpreter, built))

    def _guarded(self, blank: Result, run: Callable[[str], Result]) -> Result:
        """`run` takes the backend that is asked for."""
        try:
            result = run(self._options.backend)
            if self._options.backend == "auto" and _is_undecided_on_gpus(result):
                self._note(
                    f"{result.case} is inconclusive on NCCL, so it runs on gloo: {one_line(result.detail)}"
                )
                result = run("gloo")
        except gpus.NoGpus as error:
            result = replace(blank, obstacle=Obstacle.NO_GPU, detail=str(error))
        except ZygoteLost as error:
            self._pool.close()
            result = conclusions.import_failure(blank, str(error), str(error))
        if self._pool.cancelled:
            raise UserError("the run was cancelled")
        return result

    def _run_case(
        self,
        blank: Result,
        file: CaseFile,
        interpreter: Interpreter,
        built: Built | None,
        with_fix: bool,
        wanted: str,
    ) -> Result:
        case = file.case
        backend = self._backend(interpreter, wanted) if case.framework == "torch" else "gloo"
        config = WorldConfig(
            blank.world_size, case.framework, backend, case.devices, check_races=case.check_races
        )
        requirements = [Requirement(text) for text in (case.framework, *case.requires)]
        imports = [name for name in file.imports if _is_third_party(name, file)]
        names = worth_naming(file.package, [each.name for each in requirements], built)
        question = Examine(file.package, names, case.component, imports, built)
        program, facts = self._examine(question, interpreter, backend, case.framework)
        result = conclusions.with_facts(blank, facts, backend)
        try:
            return self._decide(result, file, program, facts, config, unmet(requirements, facts), with_fix)
        except RanOtherCode as error:
            return conclusions.other_code(result, str(error))

    def _decide(
        self,
        result: Result,
        file: CaseFile,
        program: Program,
        facts: Installation,
        config: WorldConfig,
        missing: list[str],
        with_fix: bool,
    ) -> Result:
        case = file.case
        usable = result.world_size in case.world_sizes
        if facts.state == "other-code":
            raise RanOtherCode(facts.error)
        if facts.state == "not-installed" or missing:
            absent = [file.package] if facts.state == "not-installed" else []
            result = conclusions.not_installed(result, list(dict.fromkeys(absent + missing)))
        elif not usable:
            sizes = ", ".join(map(str, case.world_sizes))
            detail = f"its trigger is proven on {sizes} ranks, not on {result.world_size}"
            result = replace(result, obstacle=Obstacle.WORLD_SIZE, detail=detail)
        elif facts.state == "import":
            result = conclusions.import_failure(result, facts.error, facts.evidence)
        elif facts.lookalike and not _has_recorded_run(file):
            return conclusions.misspelt(result, case.component, facts.lookalike)
        elif facts.state == "absent":
            result = conclusions.absent(result, case.component)
        else:
            steps = self._steps(file, program, program.imports, config, facts)
            judgements = steps.on_upstream()
            result = conclusions.judged(result, combine(judgements))
            if with_fix and result.verdict in _DECIDED:
                result = _with_remedies(result, steps, judgements)
        lacks_component = facts.state in ("not-installed", "absent")
        if with_fix and file.has_replacement and lacks_component and usable and case.framework not in missing:
            steps = self._steps(file, program, [case.framework], config, facts)
            outcome, detail = steps.with_fix("replacement", file.variants())
            result = replace(result, fix=outcome, fix_detail=conclusions.shortened(detail))
        return result

    def _examine(
        self, question: Examine, interpreter: Interpreter, backend: str, framework: str | None
    ) -> tuple[Program, Installation]:
        """Releases on one Python share their import of torch, and a release's cases that of the package.

        What a case imports beyond that stays in a zygote of its own, where it cannot affect another case.
        """
        preload = frameworks.package(question.package).preload
        shared = ["torch", *(name for name in preload if name.startswith("torch."))]
        base = replace(program_for(Interpreter(interpreter.python), "torch", backend), imports=shared)
        # After the package, so that a failure in these cannot change how that imports.
        imports = [*filter(None, [framework]), *preload, "distrepro.invariants"]
        program = program_for(interpreter, question.package, backend)
        package_only = module_names(question.package)[:1]
        program = replace(program, base=base if framework == "torch" else None, imports=package_only)
        facts = self._facts(program, replace(question, component=(), imports=()))
        program = replace(program, base=program, name="preloaded", imports=imports)
        if facts.state == "ready" and (question.component or question.imports):
            program = replace(program, base=program, name=repr((question.component, question.imports)))
            facts = self._facts(program, question)
        return program, facts

    def _facts(self, program: Program, question: Examine) -> Installation:
        found: list[Installation] = [answer.reply for answer in self._pool.ask(program, question)]
        if failed := next((facts for facts in found if facts.state in ("import", "other-code")), None):
            self._pool.forget(program)  # a second try in the same process can wrongly succeed
        return failed or found[0]

    def _steps(
        self,
        file: CaseFile,
        program: Program,
        preload: Sequence[str],
        config: WorldConfig,
        facts: Installation,
    ) -> CaseSteps:
        start = functools.partial(start_world, self._pool.starter(program, preload), note=self._note)
        repeat = self._options.repeat or file.case.repeat
        bare = next(each for each in program.lineage() if each.name == file.package)

        def start_bare(config: WorldConfig) -> World:
            return start_world(self._pool.starter(bare, bare.imports), config, note=self._note)

        timeout = self._options.timeout
        return CaseSteps(file, start, start_bare, config, timeout, repeat, facts.places, self.inputs)

    def _run_script(
        self, blank: Result, script: Script, interpreter: Interpreter, built: Built | None, wanted: str
    ) -> Result:
        symptom = Symptom(compile_symptom(script.symptom), may_hang=True)
        backend = self._backend(interpreter, wanted)
        question = Examine(blank.package, worth_naming(blank.package, [], built), built=built)
        program, facts = self._examine(question, interpreter, backend, None)
        result = conclusions.with_facts(blank, facts, backend)
        if facts.state == "other-code":
            return conclusions.other_code(result, facts.error)
        if facts.state == "not-installed":
            return conclusions.not_installed(result, [blank.package])
        if facts.state == "import":
            return conclusions.import_failure(result, facts.error, facts.evidence)
        # Always fresh interpreters: a script may set variables or read its rank before its imports.
        config = WorldConfig(blank.world_size, None, backend)
        start = functools.partial(start_world, self._pool.spawner(program), note=self._note)
        rules = symptom_rules(symptom, self._options.timeout or DEFAULT_TIMEOUT)
        rules = replace(rules, on_mismatch="explain", must_exit=True)
        task = RunScript(str(script.path), blank.package, facts.places)
        try:
            runs = [
                run_gathering(self.inputs, start, config, task, rules)
                for _ in range(self._options.repeat or 1)
            ]
        except RanOtherCode as error:
            return conclusions.other_code(result, str(error))
        judgement = judge_triggers(runs, symptom)
        detail = judgement.detail.replace("the trigger failed", "it failed")
        detail = "every rank exits 0" if judgement.verdict == "not-affected" else detail
        return conclusions.judged(result, replace(judgement, detail=detail))

    def _backend(self, interpreter: Interpreter, wanted: str) -> str:
        return gpus.choose_backend(interpreter.python, wanted, self._options.world_size, self._note)


def _is_undecided_on_gpus(result: Result) -> bool:
    """As where a case sends CPU tensors, or DeepSpeed finds a GPU and no CUDA toolkit."""
    return result.verdict == "inconclusive" and backend_of(result) == "nccl" and not result.obstacle.is_skip


def _has_recorded_run(file: CaseFile) -> bool:
    """Then some release has its component, spelt as it is."""
    recorded = load_recorded() if file.is_bundled else []
    return any(each.digest == file.digest and each.verdict in _DECIDED for each in recorded)


def _with_remedies(
    result: Result, steps: CaseSteps, judgements: Sequence[tuple[Variant, Judgement]]
) -> Result:
    """The fix runs on every variant that was decided, and the workaround on those that have the bug."""
    if fix := steps.file.fix:
        outcome, detail = steps.with_fix(fix, [each for each, seen in judgements if seen.verdict in _DECIDED])
        result = replace(result, fix=outcome, fix_detail=conclusions.shortened(detail))
    affected = [each for each, seen in judgements if seen.verdict == "affected"]
    if affected and steps.file.runs_workaround:
        outcome, detail = steps.with_workaround(affected)
        shown = "" if outcome == "none" else outcome
        result = replace(result, workaround=shown, workaround_detail=conclusions.shortened(detail))
    return result


def program_for(interpreter: Interpreter, package: str, backend: str) -> Program:
    # PYTHONOPTIMIZE would remove the assertions that the verdict rests on.
    variables = {**frameworks.package(package).variables_for(backend), "PYTHONOPTIMIZE": ""}
    module, ours = "distrepro.cases.rank_program", ("distrepro_fixes", "distrepro_hunts", "distrepro_repros")
    return Program(interpreter.python, module, interpreter.paths, variables, packages=ours, name=package)


def _is_third_party(module: str, file: CaseFile) -> bool:
    """Ours and the case's own helpers are imported on the ranks, after the fix."""
    top = module.partition(".")[0]
    beside = file.path.parent / top
    return not (top.startswith("distrepro") or beside.with_suffix(".py").exists() or beside.is_dir())
