"""What the check of races adds to a test."""

import json
import statistics
import sys
from pathlib import Path

from benchmarks.measuring import pytest_command, show, timed

ROUNDS = 3


def cost_of_the_check(folder: Path) -> None:
    command = pytest_command(folder, "distrepro_races")
    rounds = [
        [_seconds([*command, *flag], folder) for flag in ([], ["--ranks-check-races"])] for _ in range(ROUNDS)
    ]
    for name in rounds[0][0]:
        off, on = (statistics.median(each[side][name] for each in rounds) for side in (0, 1))
        show(f"{name}: without, and with", f"{off * 1000:.3g} ms and {on * 1000:.3g} ms ({on / off:.2f})")


def _seconds(command: list[str], folder: Path) -> dict[str, float]:
    output = timed(command, folder)[1]
    if "1 passed" not in output:
        sys.exit(f"the workload did not pass:\n{output}")
    return dict(json.loads((folder / "seconds.json").read_text()))
