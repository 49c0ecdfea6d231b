"""The whole `distrepro vet` command, beside one plain torchrun run of the same script."""

import statistics
import sys
from pathlib import Path

from benchmarks.measuring import TORCHRUN, WORKLOADS, show, show_target, timed

_JOBS = ("ddp", "fsdp", "bypassing", "dividing", "saving", "evaluating", "saving evaluating")
_PAIRS = 3


def beside_torchrun(folder: Path) -> None:
    ratios = []
    for job in _JOBS:
        script = [str(WORKLOADS / "vetted_training.py"), *job.split()]
        pairs = [(_vetted(script, folder), _launched(script, folder)) for _ in range(_PAIRS)]
        ratios.append(statistics.median(ours / theirs for ours, theirs in pairs))
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        show(job, f"{ours:.2f} s, torchrun {theirs:.2f} s, ratio {ratios[-1]:.2f}")
    median = statistics.median(ratios)
    show_target("the median script, over torchrun", f"{median:.2f}", "1.5", median <= 1.5)


def _vetted(script: list[str], folder: Path) -> float:
    seconds, output = timed([sys.executable, "-m", "distrepro", "vet", *script], folder)
    if "in 12 steps on 2 ranks" not in output or "no pass" in output:
        sys.exit(f"vet did not run {script}:\n{output}")
    return seconds


def _launched(script: list[str], folder: Path) -> float:
    seconds, output = timed([sys.executable, *TORCHRUN, *script], folder)
    (folder / "state.pt").unlink(missing_ok=True)
    if "Traceback" in output:
        sys.exit(f"torchrun did not run {script}:\n{output}")
    return seconds
