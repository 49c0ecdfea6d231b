"""What one hunt found in one environment."""

import json
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from distrepro.cases.model import CaseFile
from distrepro.hunting.candidates import Candidate, in_order
from distrepro.hunting.catalog import HuntFile
from distrepro.hunting.example import Options, Value
from distrepro.hunting.search import Findings
from distrepro.hunting.space import Space


@dataclass
class HuntReport:
    hunt: HuntFile
    seed: int
    version: str = ""
    shell_line: str = ""  # a command that hunts in the same environment
    space: Space = field(default_factory=lambda: Space({}))
    findings: Findings = field(default_factory=Findings)
    obstacle: str = ""  # why it could not run, or could not go on
    is_installed: bool = True
    ignored: Collection[str] = ()  # the ids of known bugs that the user accepts
    is_for_configuration: bool = False

    @property
    def title(self) -> str:
        if not self.version:
            return f"the {self.hunt.name} hunt"
        return f"{self.hunt.name} on {self.hunt.package} {self.version}"

    @property
    def candidates(self) -> list[Candidate]:
        return in_order(self.findings.candidates)

    @property
    def faults(self) -> list[Candidate]:
        """The candidates that fail the command."""
        return [each for each in self.candidates if not self.excuse(each)]

    def excuse(self, candidate: Candidate) -> str:
        """Why it does not fail the command, if it does not."""
        if self.is_for_configuration and candidate.lead and candidate.lead.cpu_only:
            return "only on CPU"
        if not candidate.is_ordinary:
            return f"only with {options_text(self.space.odd_part(candidate.failure.options))}"
        bugs = [each for each in candidate.known if each.id not in self.ignored]
        if candidate.known and all(isinstance(each, CaseFile) and each.case.intended for each in bugs):
            return "intended upstream" if bugs else "ignored"
        return ""

    @property
    def decided(self) -> bool:
        """Neither refusals nor accepted bugs show that anything works. One example alone need not."""
        is_explained = self.findings.examples == 1 and self.candidates and not self.is_for_configuration
        return not self.obstacle and bool(self.faults or self.findings.deciding["passed"] or is_explained)

    @property
    def doubtful_examples(self) -> int:
        """Those that may have met a bug, and gave no candidate."""
        return self.findings.deciding["unconfirmed"] + self.findings.unfinished_count

    @property
    def unexercised(self) -> dict[str, list[Value]]:
        return self.space.unexercised(self.findings.exercised)

    def command(self, options: Options) -> str:
        return f"{self.shell_line} --example {shlex.quote(json.dumps(options))}"

    def candidates_as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "hunt": self.hunt.name,
                "package": self.hunt.package,
                "version": self.version,
                "kind": candidate.failure.kind,
                "options": candidate.failure.options,
                "detail": candidate.detail,
                "known": next(iter(candidate.cases), None),
                "also_known": candidate.cases[1:],
                "lead": candidate.lead and candidate.lead.id,
                "excuse": self.excuse(candidate) or None,
                "command": self.command(candidate.failure.options),
                "similar": [{"options": each.options, "detail": each.detail} for each in candidate.similar],
            }
            for candidate in self.candidates
        ]


def value_text(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def options_text(options: Options) -> str:
    words = [f"{name}={value_text(value)}" for name, value in options.items()]
    return ", ".join(words) or "the default options"
