"""Runs a workload under pytest, and prints figures."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
# pip has compiled every other package. This checkout would be compiled again by each process of each run.
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)
TORCHRUN = [str(WORKLOADS / "local_torchrun.py"), "--nproc-per-node=2"]


@dataclass(frozen=True)
class Timing:
    wall: float
    each_further: float  # seconds from the end of the first test to the end of the last, per test
    usage: dict[str, list[float]]  # at a tenth of the run and at its end


def pytest_command(
    folder: Path, workload: str, launcher: Sequence[str] = (), with_plugin: bool = False
) -> list[str]:
    for name in ("stopwatch.py", f"{workload}.py"):
        shutil.copy(WORKLOADS / name, folder)
    (folder / "pytest.ini").write_text("[pytest]\n")
    plugin = [] if with_plugin or workload.startswith("distrepro") else ["-pno:distrepro"]
    return [sys.executable, *launcher, "-m", "pytest", "-q", "-pstopwatch", *plugin, f"{workload}.py"]


def time_tests(
    folder: Path, workload: str, count: int, launcher: Sequence[str] = (), **variables: str
) -> Timing:
    command = pytest_command(folder, workload, launcher)
    wall, output = timed(command, folder, TESTS=str(count), **variables)
    if f"{count} passed" not in output:
        sys.exit(f"{workload} did not pass its {count} tests:\n{output}")
    log = json.loads((folder / "stopwatch.json").read_text())
    return Timing(wall, (log["ends"][-1] - log["ends"][0]) / max(count - 1, 1), log["usage"])


def median(timings: Sequence[Timing]) -> Timing:
    wall = statistics.median(timing.wall for timing in timings)
    return Timing(wall, statistics.median(timing.each_further for timing in timings), timings[0].usage)


def timed(command: Sequence[str], folder: Path, **variables: str) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT | variables, capture_output=True, text=True, check=False
    )
    return time.perf_counter() - began, done.stdout + done.stderr


def show(label: str, figure: str) -> None:
    print(f"  {label:<58} {figure}", flush=True)


def show_target(label: str, figure: str, target: str, is_met: bool) -> None:
    show(label, f"{figure}  (target {target}: {'met' if is_met else 'MISSED'})")
