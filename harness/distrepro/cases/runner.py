"""Runs cases, or a script, on an installation and gives their results."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from distrepro.cases import conclusions
from distrepro.cases.model import CaseFile
from distrepro.cases.script import Script, compile_symptom
from distrepro.cases.steps import CaseSteps, Variant, symptom_rules
from distrepro.cases.tasks import RunScript, RunStep
from distrepro.cases.verdicts import Judgement, Symptom, combine, judge_triggers
from distrepro.errors import UserError
from distrepro.installation.dependencies import unmet, worth_naming
from distrepro.installation.inputs import Inputs
from distrepro.installation.inspection import Built, Examine
from distrepro.installation.runner import Installation, RanOtherCode, Runner
from distrepro.ranks.cluster import gpus
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_TIMEOUT
from distrepro.ranks.options import RankOptions
from distrepro.ranks.supervisor.zygote_handle import ZygoteLost
from distrepro.results.model import JUDGED, Obstacle, Result
from distrepro.results.setups import backend_of
from distrepro.results.storage import load_recorded
from distrepro.text import one_line
from distrepro.world_config import WorldConfig


class CaseRunner(Runner):
    def __init__(self, options: RankOptions, note: Callable[[str], None]) -> None:
        super().__init__(RunStep.__module__, options.start, note)
        self._options = options

    def run(
        self,
        subject: CaseFile | Script,
        interpreter: Interpreter,
        *,
        with_fix: bool = True,
        built: Built | None = None,
        inputs: Inputs | None = None,
    ) -> Result:
        """The files that the ranks read are added to `inputs`."""
        blank = Result.blank(subject.id, subject.package, self._options.world_size, subject.digest)

        def attempt(wanted: str) -> Result:
            is_jax = isinstance(subject, CaseFile) and subject.case.framework == "jax"
            size = self._options.world_size
            backend = "gloo" if is_jax else gpus.choose_backend(interpreter.python, wanted, size, self.note)
            framework = subject.case.framework if isinstance(subject, CaseFile) else None
            question = _question(subject, built)
            installation = self.examine(interpreter, question, framework, backend, _slow_imports(subject))
            result = conclusions.with_facts(blank, installation.facts, backend)
            config = self._options.world_config(framework, backend, check_collectives=True)
            try:
                if installation.facts.state == "other-code":
                    raise RanOtherCode(installation.facts.error)
                if isinstance(subject, Script):
                    return self._run_script(result, subject, installation, config, inputs)
                return _decide(
                    result, CaseSteps(subject, installation, config, self._options, inputs), with_fix
                )
            except RanOtherCode as error:
                return conclusions.other_code(result, str(error))

        try:
            result = attempt(self._options.backend)
            if self._options.backend == "auto" and _is_undecided_on_gpus(result):
                self.note(
                    f"{result.case} is inconclusive on NCCL, so it runs on gloo: {one_line(result.detail)}"
                )
                result = attempt("gloo")
        except gpus.NoGpus as error:
            result = replace(blank, obstacle=Obstacle.NO_GPU, detail=str(error))
        except ZygoteLost as error:
            self.close()
            result = conclusions.import_failure(blank, str(error), str(error))
        if self.pool.cancelled:
            raise UserError("the run was cancelled")
        return result

    def _run_script(
        self, result: Result, script: Script, on: Installation, config: WorldConfig, inputs: Inputs | None
    ) -> Result:
        if on.facts.state == "not-installed":
            return conclusions.not_installed(result, [script.package])
        if on.facts.state == "import":
            return conclusions.import_failure(result, on.facts.error, on.facts.evidence)
        symptom = Symptom(compile_symptom(script.symptom), may_hang=True)
        rules = symptom_rules(symptom, self._options.timeout or DEFAULT_TIMEOUT)
        rules = replace(rules, on_mismatch="explain", must_exit=True)
        # In fresh interpreters, since a script may set variables or read its rank before its imports.
        task, repeats = RunScript(str(script.path)), range(self._options.repeat or 1)
        judgement = judge_triggers([on.run(task, config, rules, "nothing", inputs) for _ in repeats], symptom)
        detail = judgement.detail.replace("the trigger failed", "it failed")
        detail = "every rank exits 0" if judgement.verdict == "not-affected" else detail
        return conclusions.judged(result, replace(judgement, detail=detail))


def _question(subject: CaseFile | Script, built: Built | None) -> Examine:
    if isinstance(subject, Script):
        return Examine(subject.package, worth_naming(subject.package, [], built), built=built)
    names = worth_naming(subject.package, [subject.case.framework, *subject.case.installs], built)
    imports = [name for name in subject.imports if _is_third_party(name, subject)]
    return Examine(subject.package, names, subject.case.component, imports, built)


def _slow_imports(subject: CaseFile | Script) -> list[str]:
    """Most steps of our cases of torch would import dynamo anew. A user's bug may lie in that import."""
    is_ours = isinstance(subject, CaseFile) and subject.is_bundled
    return ["torch._dynamo"] if is_ours and subject.package == "torch" else []


def as_run(options: RankOptions, result: Result) -> RankOptions:
    """The options that repeat a run, whatever the machine would choose or a file would set next time."""
    backend = result.environment.get("backend", options.backend)
    return replace(options, nproc=result.world_size, backend=backend)


def _decide(result: Result, steps: CaseSteps, with_fix: bool) -> Result:
    file, case, facts = steps.file, steps.file.case, steps.installation.facts
    usable = result.world_size in case.world_sizes
    missing = unmet([case.framework, *case.requires], facts)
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
        judgements = steps.on_upstream()
        result = conclusions.judged(result, combine(judgements))
        if with_fix and result.verdict in JUDGED:
            result = _with_remedies(result, steps, judgements)
    lacks_component = facts.state in ("not-installed", "absent")
    if with_fix and file.has_replacement and lacks_component and usable and case.framework not in missing:
        steps = replace(steps, installation=replace(steps.installation, preload=[case.framework]))
        outcome, detail = steps.with_fix("replacement", file.variants())
        result = replace(result, fix=outcome, fix_detail=conclusions.shortened(detail))
    return result


def _is_undecided_on_gpus(result: Result) -> bool:
    """As where a case sends CPU tensors, or DeepSpeed finds a GPU and no CUDA toolkit."""
    return result.verdict == "inconclusive" and backend_of(result) == "nccl" and not result.obstacle.is_skip


def _has_recorded_run(file: CaseFile) -> bool:
    """Then some release has its component, spelt as it is."""
    recorded = load_recorded() if file.is_bundled else []
    return any(each.digest == file.digest and each.verdict in JUDGED for each in recorded)


def _with_remedies(
    result: Result, steps: CaseSteps, judgements: Sequence[tuple[Variant, Judgement]]
) -> Result:
    """The fix runs on every variant that was decided, and the workaround on those that have the bug."""
    if fix := steps.file.fix:
        outcome, detail = steps.with_fix(fix, [each for each, seen in judgements if seen.verdict in JUDGED])
        result = replace(result, fix=outcome, fix_detail=conclusions.shortened(detail))
    affected = [each for each, seen in judgements if seen.verdict == "affected"]
    if affected and steps.file.runs_workaround:
        outcome, detail = steps.with_workaround(affected)
        shown = "" if outcome == "none" else outcome
        result = replace(result, workaround=shown, workaround_detail=conclusions.shortened(detail))
    return result


def _is_third_party(module: str, file: CaseFile) -> bool:
    """Ours and the case's own helpers are imported on the ranks, after the fix."""
    top = module.partition(".")[0]
    beside = file.path.parent / top
    return not (top.startswith("distrepro") or beside.with_suffix(".py").exists() or beside.is_dir())
