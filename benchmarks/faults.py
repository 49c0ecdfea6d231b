"""How soon a fault is reported, and how soon the ranks are gone once pytest is."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.measuring import ENVIRONMENT, pytest_command, show_target, timed


def time_to_report(folder: Path) -> None:
    command = pytest_command(folder, "distrepro_faults")
    for framework in ("torch", "jax"):
        timed([*command, "-k", "test_fault"], folder, FRAMEWORK=framework)
        ends = json.loads((folder / "stopwatch.json").read_text())["ends"]
        moments = [line.split() for line in (folder / "faults").read_text().splitlines()]
        (folder / "faults").unlink()
        slowest, name = max((end - float(at), name) for (name, at), end in zip(moments, ends, strict=True))
        show_target(
            f"{framework}: slowest report of {len(ends)} faults ({name})",
            f"{slowest:.2f} s",
            "1 s",
            slowest <= 1,
        )
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        seconds = _time_to_vanish([*command, "-k", "test_stuck"], folder, ending)
        show_target(f"every process gone after {ending.name}", f"{seconds:.2f} s", "2 s", seconds <= 2)


def _time_to_vanish(command: list[str], folder: Path, ending: signal.Signals) -> float:
    with subprocess.Popen(
        command,
        cwd=folder,
        env=ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        while not (folder / "stuck").exists():
            if process.poll() is not None:
                sys.exit("the stuck test did not start")
            time.sleep(0.05)
        (folder / "stuck").unlink()
        family = psutil.Process(process.pid).children(recursive=True)
        began = time.perf_counter()
        process.send_signal(ending)
        while any(map(_is_alive, family)) and time.perf_counter() - began < 60:
            time.sleep(0.005)
        return time.perf_counter() - began


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
