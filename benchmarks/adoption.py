"""torch's own gloo suite, adopted and under its own harness."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.measuring import pytest_command, show, show_target, timed

_ONE_IN = 10  # the whole suite takes its own harness about twenty minutes


@dataclass(frozen=True)
class _Run:
    wall: float
    outcomes: dict[str, str]
    in_tests: float


def gloo_suite(folder: Path) -> None:
    *command, file = pytest_command(folder, "torch_gloo_suite", with_plugin=True)
    adopted = _run([*command, "--ranks-adopt", file], folder)
    sample = list(adopted.outcomes)[::_ONE_IN]
    own = _run([*command, "-pno:distrepro", *(f"{file}::TestGloo::{name}" for name in sample)], folder)
    if own.outcomes != {name: adopted.outcomes[name] for name in sample}:
        sys.exit(f"the outcomes differ:\n{own.outcomes}\n{adopted.outcomes}")
    estimate = own.wall + own.in_tests * (len(adopted.outcomes) / len(sample) - 1)
    for label, run in (("adopted", adopted), (f"own harness, one test in {_ONE_IN}", own)):
        tally = ", ".join(f"{count} {outcome}" for outcome, count in Counter(run.outcomes.values()).items())
        show(f"{label}: {tally}", f"{run.wall:.0f} s")
    show(f"own harness, estimated for all {len(adopted.outcomes)}", f"{estimate:.0f} s")
    ratio = estimate / adopted.wall
    show_target("adopted against its own harness", f"{ratio:.1f}x faster", "10x", ratio >= 10)


def _run(command: list[str], folder: Path) -> _Run:
    wall, output = timed([*command, "--junitxml=report.xml"], folder, BACKEND="gloo", WORLD_SIZE="2")
    tests = list(ElementTree.parse(folder / "report.xml").iter("testcase"))
    if not tests or any(part.tag in ("failure", "error") for test in tests for part in test):
        sys.exit(f"torch's suite did not pass:\n{output}")
    outcomes = {
        test.attrib["name"]: "passed" if test.find("skipped") is None else "skipped" for test in tests
    }
    return _Run(wall, outcomes, sum(float(test.attrib["time"]) for test in tests))
