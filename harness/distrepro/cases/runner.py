"""Runs cases, or a script, on an installation and gives their results."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.requirements import Requirement

from distrepro import frameworks
from distrepro.cases.inspection import Examine, Installation
from distrepro.cases.model import CaseFile
from distrepro.cases.rank_program import RunScript
from distrepro.cases.script import Script, compile_symptom
from distrepro.cases.steps import CaseSteps, run_step, symptom_rules
from distrepro.cases.verdicts import Judgement, Symptom, judge_triggers
from distrepro.errors import UserError
from distrepro.frameworks import WorldConfig
from distrepro.ranks.cluster import gpus
from distrepro.ranks.cluster.local import start_world
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_RANKS, DEFAULT_TIMEOUT
from distrepro.ranks.supervisor.zygote_handle import Program, ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import ZygotePool
from distrepro.results.model import Obstacle, Result
from distrepro.text import one_line

MAX_EVIDENCE = 8000


@dataclass(frozen=True)
class RunOptions:
    world_size: int = DEFAULT_RANKS
    backend: str = "auto"
    start: str = "auto"
    timeout: float | None = None
    repeat: int | None = None


class CaseRunner:
    """For one thread; only `cancel` may be called from another."""

    def __init__(self, options: RunOptions, note: Callable[[str], None]) -> None:
        self._options = options
        self._note = functools.cache(note)  # each thing is said once
        self._pool = ZygotePool(options.start, self._note)

    def __enter__(self) -> CaseRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def cancel(self) -> None:
        self._pool.cancel()

    def run(
        self, cases: Sequence[CaseFile], interpreter: Interpreter, *, with_fix: bool = True
    ) -> Iterator[Result]:
        for file in cases:
            blank = Result.blank(file.id, file.package, self._options.world_size, file.digest)
            yield self._guarded(blank, functools.partial(self._run_case, blank, file, interpreter, with_fix))

    def run_script(self, script: Script, package: str, interpreter: Interpreter) -> Result:
        blank = Result.blank(script.id, package, self._options.world_size, script.digest)
        return self._guarded(blank, functools.partial(self._run_script, blank, script, interpreter))

    def _guarded(self, blank: Result, run: Callable[[], Result]) -> Result:
        try:
            result = run()
        except gpus.NoGpus as error:
            result = replace(blank, obstacle=Obstacle.NO_GPU, detail=str(error))
        except ZygoteLost as error:
            self._pool.close()
            result = _import_failure(blank, str(error), str(error))
        if self._pool.cancelled:
            raise UserError("the run was cancelled")
        return result

    def _run_case(self, blank: Result, file: CaseFile, interpreter: Interpreter, with_fix: bool) -> Result:
        case = file.case
        backend = self._backend(interpreter) if case.framework == "torch" else "gloo"
        config = WorldConfig(blank.world_size, case.framework, backend, case.devices)
        requirements = [Requirement(text) for text in (case.framework, *case.requires)]
        imports = [name for name in file.imports if _is_third_party(name, file)]
        question = Examine(file.package, [each.name for each in requirements], case.component, imports)
        program, facts = self._examine(question, interpreter, backend, case.framework)
        result = _with_facts(blank, facts, backend)
        missing = _unmet(requirements, facts)
        usable = blank.world_size in case.world_sizes
        if facts.state == "not-installed" or missing:
            absent = [file.package] if facts.state == "not-installed" else []
            result = _not_installed(result, list(dict.fromkeys(absent + missing)))
        elif not usable:
            sizes = ", ".join(map(str, case.world_sizes))
            detail = f"its trigger is proven on {sizes} ranks, not on {blank.world_size}"
            result = replace(result, obstacle=Obstacle.WORLD_SIZE, detail=detail)
        elif facts.state == "import":
            result = _import_failure(result, facts.error, facts.evidence)
        elif facts.state == "absent":
            names = " or ".join(dict.fromkeys(name.partition(":")[2] for name in case.component))
            result = replace(result, verdict="absent", detail=f"this release has no {names}")
            result = replace(result, evidence=f"Looked for {', '.join(case.component)}")
        else:
            steps = self._steps(file, program, program.imports, config)
            judgement, decided = steps.on_upstream()
            result = _judged(result, judgement)
            if with_fix and file.fix and judgement.verdict in ("affected", "not-affected"):
                outcome, detail = steps.with_fix(file.fix, decided)
                result = replace(result, fix=outcome, fix_detail=_shortened(detail))
        lacks_component = facts.state in ("not-installed", "absent")
        if with_fix and file.has_replacement and lacks_component and usable and case.framework not in missing:
            steps = self._steps(file, program, [case.framework], config)
            outcome, detail = steps.with_fix("replacement", file.variants())
            result = replace(result, fix=outcome, fix_detail=_shortened(detail))
        return result

    def _examine(
        self, question: Examine, interpreter: Interpreter, backend: str, framework: str | None
    ) -> tuple[Program, Installation]:
        """Releases on one Python share their import of torch, and a release's cases that of the package.

        What a case imports beyond that stays in a zygote of its own, where it cannot affect another case.
        """
        preload = frameworks.package(question.package).preload
        shared = ["torch", *(name for name in preload if name.startswith("torch."))]
        base = replace(_program(Interpreter(interpreter.python), "torch", backend), imports=shared)
        # After the package, so that a failure in these cannot change how that imports.
        imports = [*filter(None, [framework]), *preload, "distrepro.invariants"]
        program = _program(interpreter, question.package, backend)
        program = replace(program, base=base if framework == "torch" else None, imports=imports)
        facts = self._facts(program, replace(question, component=(), imports=()))
        if facts.state == "ready" and (question.component or question.imports):
            program = replace(program, base=program, name=repr((question.component, question.imports)))
            facts = self._facts(program, question)
        return program, facts

    def _facts(self, program: Program, question: Examine) -> Installation:
        found: list[Installation] = [answer.reply for answer in self._pool.ask(program, question)]
        if failed := next((facts for facts in found if facts.state == "import"), None):
            self._pool.forget(program)  # a second try in the same process can wrongly succeed
        return failed or found[0]

    def _steps(
        self, file: CaseFile, program: Program, preload: Sequence[str], config: WorldConfig
    ) -> CaseSteps:
        start = functools.partial(start_world, self._pool.starter(program, preload), config, self._note)
        return CaseSteps(file, start, self._options.timeout, self._options.repeat or file.case.repeat)

    def _run_script(self, blank: Result, script: Script, interpreter: Interpreter) -> Result:
        symptom = Symptom(compile_symptom(script.symptom), may_hang=True)
        backend = self._backend(interpreter)
        program, facts = self._examine(Examine(blank.package, ["torch", "jax"]), interpreter, backend, None)
        result = _with_facts(blank, facts, backend)
        if facts.state == "not-installed":
            return _not_installed(result, [blank.package])
        if facts.state == "import":
            return _import_failure(result, facts.error, facts.evidence)
        # Always fresh interpreters: a script may set variables or read its rank before its imports.
        config = WorldConfig(blank.world_size, None, backend)
        start = functools.partial(start_world, self._pool.spawner(program), config, self._note)
        rules = symptom_rules(symptom, self._options.timeout or DEFAULT_TIMEOUT)
        rules = replace(rules, on_mismatch="explain", must_exit=True)
        task = RunScript(str(script.path), blank.package)
        runs = [run_step(start, task, rules) for _ in range(self._options.repeat or 1)]
        judgement = judge_triggers(runs, symptom)
        detail = judgement.detail.replace("the trigger failed", "it failed")
        passed = judgement.verdict == "not-affected"
        return _judged(result, replace(judgement, detail="every rank exits 0" if passed else detail))

    def _backend(self, interpreter: Interpreter) -> str:
        options = self._options
        return gpus.choose_backend(interpreter.python, options.backend, options.world_size, self._note)


def _program(interpreter: Interpreter, package: str, backend: str) -> Program:
    # PYTHONOPTIMIZE would remove the assertions that the verdict rests on.
    variables = {**frameworks.package(package).variables_for(backend), "PYTHONOPTIMIZE": ""}
    module, ours = "distrepro.cases.rank_program", ("distrepro_fixes", "distrepro_repros")
    return Program(interpreter.python, module, interpreter.paths, variables, packages=ours, name=package)


def _is_third_party(module: str, file: CaseFile) -> bool:
    """Ours and the case's own helpers are imported on the ranks, after the fix."""
    top = module.partition(".")[0]
    beside = file.path.parent / top
    return not (top.startswith("distrepro") or beside.with_suffix(".py").exists() or beside.is_dir())


def _unmet(requirements: Sequence[Requirement], facts: Installation) -> list[str]:
    python = {"python_full_version": facts.python, "python_version": facts.python.rpartition(".")[0]}
    unmet = []
    for requirement in requirements:
        version = facts.versions[requirement.name]
        applies = not requirement.marker or requirement.marker.evaluate(python)
        if applies and not (version and requirement.specifier.contains(version, prereleases=True)):
            unmet.append(f"{requirement.name}{requirement.specifier}")
    return unmet


def _with_facts(blank: Result, facts: Installation, backend: str) -> Result:
    versions = {name: version for name, version in facts.versions.items() if version}
    environment = {"python": facts.python, "platform": facts.platform, "backend": backend, **versions}
    return replace(blank, version=facts.version, environment=environment)


def _not_installed(result: Result, requirements: Sequence[str]) -> Result:
    detail = f"not installed: pip install {shlex.join(requirements)}"
    return replace(result, obstacle=Obstacle.NOT_INSTALLED, detail=detail)


def _import_failure(result: Result, cause: str, evidence: str) -> Result:
    return replace(result, obstacle=Obstacle.IMPORT, detail=one_line(cause), evidence=_shortened(evidence))


def _judged(result: Result, judgement: Judgement) -> Result:
    detail, evidence = one_line(judgement.detail), _shortened(judgement.evidence)
    return replace(result, verdict=judgement.verdict, detail=detail, evidence=evidence)


def _shortened(text: str) -> str:
    half = MAX_EVIDENCE // 2
    left_out = len(text) - MAX_EVIDENCE
    return text if left_out <= 0 else f"{text[:half]}\n[{left_out:,} characters left out]\n{text[-half:]}"
