"""What vetting concludes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from distrepro.grouping import grouped

KINDS = (
    *("ddp-bypassed", "not-wrapped", "no-sync-last", "replicas-differ"),
    *("same-batches", "worker-duplicates", "sharded-twice", "shards-overlap", "no-set-epoch", "split-leak"),
    *("uneven-batches", "clip-before-sync", "grad-scale", "mean-of-means", "lr-schedule"),
    *("eval-padding", "eval-one-shard", "rank-conditional-collective", "checkpoint-race", "resume-state"),
    "known-bug",
)
LEVELS = ("mistake", "warning", "note")


@dataclass(frozen=True)
class Finding:
    kind: str
    level: Literal["mistake", "warning", "note"]
    line: str  # as "file:number"
    detail: str
    remedy: str
    case: str | None = None

    def is_among(self, ignored: Collection[str]) -> bool:
        return self.kind in ignored or self.case in ignored


@dataclass(frozen=True)
class Check:
    kind: str
    outcome: Literal["passed", "failed", "not checked"]
    reason: str = ""


Judgement = Finding | Check


def passed(*kinds: str) -> list[Check]:
    return [Check(kind, "passed") for kind in kinds]


def not_checked(reason: str, *kinds: str) -> list[Check]:
    return [Check(kind, "not checked", reason) for kind in kinds]


@dataclass(frozen=True)
class Failure:
    """Why the script did not run to the end of its plan."""

    text: str
    advice: str


@dataclass(frozen=True)
class Verdict:
    findings: Sequence[Finding]
    checks: Sequence[Check]  # one for each kind
    ranks: int
    steps: int
    changes: Sequence[str] = field(default=())  # how the run differed from the real job
    failure: Failure | None = None

    def to_json(self) -> dict[str, Any]:
        findings = []
        for each in self.findings:
            file, line = place_of(each.line)
            findings.append({**vars(each), "file": file, "line": line})
        return {"findings": findings, "checks": [vars(each) for each in self.checks]}


def place_of(line: str) -> tuple[str, int | None]:
    """The file, from the current folder if it is inside that."""
    file, _, number = line.rpartition(":")
    path = Path(file)
    if path.is_relative_to(Path.cwd()):
        file = str(path.relative_to(Path.cwd()))
    return file, int(number) if number else None


def combined(judgements: Sequence[Judgement]) -> tuple[list[Finding], list[Check]]:
    """One finding for each kind and line, the worst first. A doubt about a kind outweighs a pass."""
    said = sorted(
        (each for each in judgements if isinstance(each, Finding)), key=lambda each: LEVELS.index(each.level)
    )
    findings = [same[0] for same in grouped(said, lambda each: (each.kind, each.line, each.case)).values()]
    checks = [each for each in judgements if isinstance(each, Check)]
    checks += [Check(each.kind, "failed") for each in findings if each.level == "mistake"]
    checks += [Check(each.kind, "not checked", "the run could not decide") for each in findings]
    order = ("failed", "not checked", "passed")
    deciding = {}
    for kind in KINDS:
        own = [each for each in checks if each.kind == kind]
        deciding[kind] = min(own, key=lambda each: order.index(each.outcome))
    return findings, list(deciding.values())
