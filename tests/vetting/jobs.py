"""Vets the jobs of one script in one sandbox, where they share the import of torch."""

import ast
import sys
from dataclasses import replace
from pathlib import Path

from distrepro.audit.for_vet import known_bugs
from distrepro.cases.catalog import load_catalog
from distrepro.ranks.interpreter import Interpreter
from distrepro.vetting.investigation import investigate
from distrepro.vetting.runner import ScriptRunner, Settings
from distrepro.vetting.sandbox.confinement import confined
from distrepro.vetting.script import Script

SCRIPTS = Path(__file__).with_name("scripts")


def expectations(name):
    """By job, the kinds and levels that its class, or its first base, says it has."""
    found = {}
    for job in ast.parse((SCRIPTS / name).read_text()).body:
        if isinstance(job, ast.ClassDef) and (base := ast.unparse(job.bases[0])) in (*found, "Job"):
            said = [each.value.value for each in job.body if ast.unparse(each).startswith("finds = ")]
            words = (said[0] or "").split(", ") if said else None
            kinds = {tuple(f"{word}: mistake".split(": ")[:2]) for word in words or () if word}
            found[job.name] = kinds if said else found.get(base, set())
    return found


def verdicts(name, jobs, ranks, interpreter=None, **options):
    script = Script(str(SCRIPTS / name), False, (), **options)
    settings = Settings(interpreter or Interpreter(sys.executable), ranks, 120, None, network=False)
    bugs = known_bugs(load_catalog())

    def work(views):
        with ScriptRunner(settings, views, print) as runner:
            runner.start(script)
            return {job: investigate(runner, replace(script, arguments=[job]), bugs) for job in jobs}

    return confined(work, network=False, written=[])


def kinds_of(verdict):
    return {(finding.kind, finding.level) for finding in verdict.findings}


def assert_as_expected(name, job, verdict):
    """Where the job's own class marks a line with "here", the finding is on that line."""
    assert not verdict.failure, verdict.failure.text
    assert verdict.steps
    assert kinds_of(verdict) == expectations(name)[job], verdict.findings
    source = (SCRIPTS / name).read_text()
    own = next(each for each in ast.parse(source).body if getattr(each, "name", None) == job)
    marked = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# here")]
    for finding in verdict.findings:
        assert finding.line.startswith(str(SCRIPTS))
        assert any(map(str.isdigit, finding.detail))
        for number in set(marked) & set(range(own.lineno, own.end_lineno + 1)):
            assert finding.line == f"{SCRIPTS / name}:{number}"
