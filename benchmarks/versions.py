"""The matrix beside one torchrun launch for each case and release, and audit beside its file's size."""

import contextlib
import io
import os
import statistics
import sys
import time
from pathlib import Path

from tools.releases import interpreter_for

from benchmarks.measuring import TORCHRUN, show, show_target, timed
from distrepro.cases.catalog import load_catalog
from distrepro.cases.code.export import export_case
from distrepro.cli import main
from distrepro.results import storage

RELEASES = ">=0.19.0,<=0.20.3"
FIRST_CASES = ["deepspeed-8298", "deepspeed-8312"]
MATRIX = [
    sys.executable,
    "-m",
    "distrepro",
    "matrix",
    "deepspeed",
    "--versions",
    RELEASES,
    "--json",
    "found.json",
]


def matrix(folder: Path) -> None:
    cases = load_catalog().select(package="deepspeed")
    timed(MATRIX, folder)  # builds the environments
    releases = sorted({str(result.version) for result in storage.load(folder / "found.json")})
    two = timed([*MATRIX, "--rerun", *(f"--case={name}" for name in FIRST_CASES)], folder)[0]
    every = timed([*MATRIX, "--rerun"], folder)[0]
    verdicts = {
        (result.case, result.version): result.verdict for result in storage.load(folder / "found.json")
    }
    show("a repeat from saved results", f"{timed(MATRIX, folder)[0]:.1f} s")

    launches, agreeing = [], 0
    for number, release in enumerate(releases):
        interpreter = interpreter_for("deepspeed", release)
        # Two cases a release, in turn: a launch's time is nearly all imports, whatever the case.
        for case in (cases[(2 * number + offset) % len(cases)] for offset in range(2)):
            (folder / "script.py").write_text(export_case(case, []))
            command = [interpreter.python, *TORCHRUN, "script.py"]
            seconds, output = timed(command, folder, PYTHONPATH=os.pathsep.join(interpreter.paths))
            agreeing += ("ChildFailedError" in output) == (verdicts[case.id, release] != "not-affected")
            launches.append(seconds)
    usual = statistics.median(launches)  # not the mean: a wait for a hang must not flatter the matrix
    show("one torchrun launch: median, and fastest", f"{usual:.1f} s and {min(launches):.1f} s")
    show("launches that agree with the matrix", f"{agreeing} of {len(launches)}")
    for names, seconds, divisor in ((FIRST_CASES, two, 3), ([case.id for case in cases], every, 5)):
        baseline = usual * len(names) * len(releases)
        figure = f"{seconds:.0f} s against {baseline:.0f} s ({seconds / baseline:.2f})"
        label = f"{len(names)} cases on {len(releases)} releases"
        show_target(label, figure, f"1/{divisor}", seconds <= baseline / divisor)


def audit(folder: Path) -> None:
    """In this process, so that start-up does not hide the growth."""
    entries = {
        "requirements.txt": ("", "{name}=={version}\n"),
        "uv.lock": ("version = 1\n", '[[package]]\nname = "{name}"\nversion = "{version}"\n'),
        "environment.yml": ("dependencies:\n", "  - {name}={version}\n"),
    }
    for name, (head, entry) in entries.items():
        seconds = []
        for count in (500, 5000):
            pins = [("accelerate", "1.16.0"), *((f"package{number}", "1.0") for number in range(count - 1))]
            (folder / name).write_text(head + "".join(entry.format(name=n, version=v) for n, v in pins))
            seconds.append(statistics.median(_time_audit(folder / name) for _ in range(5)))
        growth = seconds[1] / seconds[0]
        figure = f"{seconds[0]:.3f} s and {seconds[1]:.3f} s ({growth:.1f}x)"
        show_target(f"{name}: 500 and 5,000 packages", figure, "10x or less", growth <= 10)


def _time_audit(path: Path) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(["audit", str(path)])
    if "accelerate-4359" not in output.getvalue():
        sys.exit(f"audit did not find the planted pin in {path.name}")
    return time.perf_counter() - began
