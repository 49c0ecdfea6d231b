"""Runs cases, or a script, on an installation and gives their results."""

from __future__ import annotations

import datetime
import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from distrepro.cases.model import CaseFile
from distrepro.cases.script import compile_symptom, script_digest
from distrepro.cases.trial import Trial, run_step, symptom_rules
from distrepro.cases.verdicts import Finding, Symptom, judge_triggers
from distrepro.errors import UserError
from distrepro.ranks.cluster import gpus
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.limits import DEFAULT_TIMEOUT
from distrepro.ranks.supervisor.world import Shape, start_crew
from distrepro.ranks.supervisor.zygote_handle import Zygote, ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import Hosts
from distrepro.ranks.worker.channel import Message
from distrepro.results.model import Result
from distrepro.text import one_line

MAX_EVIDENCE = 8000


@dataclass(frozen=True)
class RunOptions:
    world_size: int = 2
    backend: str = "auto"
    start: str = "auto"
    timeout: float | None = None
    repeat: int | None = None


class CaseRunner:
    """For one thread; only `cancel` may be called from another."""

    def __init__(self, options: RunOptions, note: Callable[[str], None]) -> None:
        self._options = options
        self._note = functools.cache(note)  # each thing is said once
        self._hosts = Hosts(options.start, self._note)

    def __enter__(self) -> CaseRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._hosts.close()

    def cancel(self) -> None:
        self._hosts.cancel()

    def run(
        self, cases: Sequence[CaseFile], interpreter: Interpreter, *, with_fix: bool = True
    ) -> Iterator[Result]:
        for file in cases:
            blank = self._blank(file.id, file.package, file.digest)
            yield self._guarded(blank, functools.partial(self._run_case, blank, file, interpreter, with_fix))

    def run_script(self, script: Path, package: str, symptom: str, interpreter: Interpreter) -> Result:
        wanted = Symptom(compile_symptom(symptom), may_hang=True)
        blank = self._blank(script.stem, package, script_digest(script, symptom))
        return self._guarded(blank, functools.partial(self._run_script, blank, script, wanted, interpreter))

    def _blank(self, case: str, package: str, digest: str) -> Result:
        today = datetime.datetime.now(datetime.UTC).date().isoformat()
        size = self._options.world_size
        return Result(case, package, None, size, "inconclusive", "none", "", date=today, digest=digest)

    def _guarded(self, blank: Result, run: Callable[[], Result]) -> Result:
        try:
            result = run()
        except gpus.NoGpus as error:
            result = replace(blank, obstacle="no-gpu", detail=str(error))
        except ZygoteLost as error:
            self._hosts.close()
            result = replace(blank, obstacle="import", detail=one_line(str(error)), evidence=str(error))
        if self._hosts.cancelled:
            raise UserError("the run was cancelled")
        return result

    def _run_case(self, blank: Result, file: CaseFile, interpreter: Interpreter, with_fix: bool) -> Result:
        case = file.case
        backend = self._backend(interpreter) if case.framework == "torch" else "gloo"
        shape = Shape(blank.world_size, case.framework, backend, case.devices)
        requirements = [Requirement(text) for text in (case.framework, *case.requires)]
        zygote, facts = self._hosts.prepare(
            interpreter,
            file.package,
            case.framework,
            backend,
            component=case.component,
            imports=[name for name in file.imports if _is_third_party(name, file)],
            distributions=[requirement.name for requirement in requirements],
        )
        result = _with_facts(blank, facts, backend)
        missing = _unmet(requirements, facts)
        usable = blank.world_size in case.world_sizes
        if facts["state"] == "not-installed" or missing:
            absent = [file.package] if facts["state"] == "not-installed" else []
            result = _not_installed(result, list(dict.fromkeys(absent + missing)))
        elif not usable:
            sizes = ", ".join(map(str, case.world_sizes))
            detail = f"its trigger is proven on {sizes} ranks, not on {blank.world_size}"
            result = replace(result, obstacle="world-size", detail=detail)
        elif facts["state"] == "import":
            result = _import_failure(result, facts)
        elif facts["state"] == "absent":
            names = " or ".join(dict.fromkeys(name.partition(":")[2] for name in case.component))
            result = replace(result, verdict="absent", detail=f"this release has no {names}")
            result = replace(result, evidence=f"Looked for {', '.join(case.component)}")
        else:
            trial = self._trial(file, zygote, facts, shape)
            finding, decided = trial.on_upstream()
            result = _with_finding(result, finding)
            if with_fix and file.fix and finding.verdict in ("affected", "not-affected"):
                outcome, detail = trial.with_fix(file.fix, decided)
                result = replace(result, fix=outcome, fix_detail=_shortened(detail))
        lacks_component = facts["state"] in ("not-installed", "absent")
        if with_fix and file.has_replacement and lacks_component and usable and case.framework not in missing:
            facts |= zygote.ask(preload=[case.framework])
            outcome, detail = self._trial(file, zygote, facts, shape).with_fix("replacement", file.variants())
            result = replace(result, fix=outcome, fix_detail=_shortened(detail))
        if facts["state"] == "import":
            self._hosts.discard()
        return result

    def _trial(self, file: CaseFile, zygote: Zygote, facts: Message, shape: Shape) -> Trial:
        spawned = self._hosts.program_for_ranks(zygote, facts)
        starter = functools.partial(start_crew, zygote, spawned, shape, self._note)
        return Trial(file, starter, self._options.timeout, self._options.repeat or file.case.repeat)

    def _run_script(self, blank: Result, script: Path, symptom: Symptom, interpreter: Interpreter) -> Result:
        backend = self._backend(interpreter)
        zygote, facts = self._hosts.prepare(
            interpreter,
            blank.package,
            None,
            backend,
            component=(),
            imports=(),
            distributions=["torch", "jax"],
        )
        result = _with_facts(blank, facts, backend)
        if facts["state"] == "not-installed":
            return _not_installed(result, [blank.package])
        if facts["state"] == "import":
            self._hosts.discard()
            return _import_failure(result, facts)
        # Always fresh interpreters: a script may set variables or read its rank before its imports.
        shape = Shape(blank.world_size, None, backend)
        starter = functools.partial(start_crew, zygote, zygote.program, shape, self._note)
        rules = symptom_rules(symptom, self._options.timeout or DEFAULT_TIMEOUT)
        rules = replace(rules, on_mismatch="explain", is_script=True)
        job = {"script": str(script.absolute()), "package": blank.package}
        runs = [run_step(starter, job, rules) for _ in range(self._options.repeat or 1)]
        finding = judge_triggers(runs, symptom)
        detail = finding.detail.replace("the trigger failed", "it failed")
        passed = finding.verdict == "not-affected"
        return _with_finding(result, replace(finding, detail="every rank exits 0" if passed else detail))

    def _backend(self, interpreter: Interpreter) -> str:
        options = self._options
        return gpus.choose_backend(interpreter.python, options.backend, options.world_size, self._note)


def _is_third_party(module: str, file: CaseFile) -> bool:
    """Ours and the case's own helpers are imported on the ranks, after the fix."""
    top = module.partition(".")[0]
    beside = file.path.parent / top
    return not (top.startswith("distrepro") or beside.with_suffix(".py").exists() or beside.is_dir())


def _unmet(requirements: Sequence[Requirement], facts: Message) -> list[str]:
    python = {"python_full_version": facts["python"], "python_version": facts["python"].rpartition(".")[0]}
    unmet = []
    for requirement in requirements:
        version = facts["versions"][requirement.name]
        applies = not requirement.marker or requirement.marker.evaluate(python)
        if applies and not (version and requirement.specifier.contains(version, prereleases=True)):
            unmet.append(f"{requirement.name}{requirement.specifier}")
    return unmet


def _with_facts(blank: Result, facts: Message, backend: str) -> Result:
    versions: dict[str, Any] = {name: version for name, version in facts["versions"].items() if version}
    environment = {"python": facts["python"], "platform": facts["platform"], "backend": backend, **versions}
    return replace(blank, version=facts["version"], environment=environment)


def _not_installed(result: Result, requirements: Sequence[str]) -> Result:
    detail = f"not installed: pip install {shlex.join(requirements)}"
    return replace(result, obstacle="not-installed", detail=detail)


def _import_failure(result: Result, facts: Message) -> Result:
    hint = ". If the case itself imports that, name it in `requires`" * facts["in_case"]
    detail = one_line(f"an import failed: {facts['error']}{hint}")
    return replace(result, obstacle="import", detail=detail, evidence=_shortened(facts["evidence"]))


def _with_finding(result: Result, finding: Finding) -> Result:
    detail, evidence = one_line(finding.detail), _shortened(finding.evidence)
    return replace(result, verdict=finding.verdict, detail=detail, evidence=evidence)


def _shortened(text: str) -> str:
    half = MAX_EVIDENCE // 2
    left_out = len(text) - MAX_EVIDENCE
    return text if left_out <= 0 else f"{text[:half]}\n[{left_out:,} characters left out]\n{text[-half:]}"
