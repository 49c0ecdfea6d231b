"""Writes what was found into a result, in words that fit a line."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from distrepro.cases.verdicts import Judgement
from distrepro.installation.inspection import Facts
from distrepro.results.model import Obstacle, Result
from distrepro.text import one_line, printable, without_middle

MAX_EVIDENCE = 8000
MAX_REASON = 600


def with_facts(blank: Result, facts: Facts, backend: str) -> Result:
    environment = {"python": facts.python, "platform": facts.platform, "backend": backend, **facts.versions}
    return replace(blank, version=facts.version, environment=environment)


def not_installed(result: Result, requirements: Sequence[str]) -> Result:
    detail = f"not installed: pip install {shlex.join(requirements)}"
    return replace(result, obstacle=Obstacle.NOT_INSTALLED, detail=detail)


def import_failure(result: Result, cause: str, evidence: str) -> Result:
    return replace(result, obstacle=Obstacle.IMPORT, detail=_reason(cause), evidence=shortened(evidence))


def absent(result: Result, component: Sequence[str]) -> Result:
    names = " or ".join(dict.fromkeys(name.partition(":")[2] for name in component))
    detail, evidence = f"this release has no {names}", f"Looked for {', '.join(component)}"
    return replace(result, verdict="absent", detail=detail, evidence=evidence, obstacle=Obstacle.NONE)


def misspelt(result: Result, component: Sequence[str], lookalike: str) -> Result:
    detail = f"correct its `component`: there is no {' or '.join(component)}. Did you mean {lookalike}?"
    return replace(result, obstacle=Obstacle.COMPONENT, detail=_reason(detail))


def other_code(result: Result, reason: str) -> Result:
    return replace(result, detail=_reason(reason))


def judged(result: Result, judgement: Judgement) -> Result:
    detail = (_reason if judgement.verdict == "inconclusive" else one_line)(judgement.detail)
    obstacle = Obstacle.IMPORT if judgement.import_failed else Obstacle.NONE
    evidence = shortened(judgement.evidence)
    return replace(result, verdict=judgement.verdict, detail=detail, evidence=evidence, obstacle=obstacle)


def _reason(text: str) -> str:
    """Why nothing was decided, on one line."""
    return without_middle(" ".join(printable(text).split()), MAX_REASON)


def shortened(text: str, limit: int = MAX_EVIDENCE) -> str:
    return without_middle(text, limit, "\n[...]\n")
