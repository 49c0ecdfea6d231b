"""Examples a second, beside one torchrun launch for each; and memory over a long hunt."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import distrepro
import distrepro_hunts
from benchmarks.measuring import TORCHRUN, WORKLOADS, show, show_target, timed
from distrepro import frameworks
from distrepro.environments.builder import interpreter_for
from distrepro.hunting.example import RANKS, Hunt, Options
from distrepro.hunting.runner import ExampleRunner
from distrepro.hunting.space import Space
from distrepro.hunting.triage import HANG_SECONDS
from distrepro.matrix.capacity import default_width
from distrepro.ranks.interpreter import Interpreter

RELEASES = {"deepspeed": "0.20.3", "accelerate": "1.16.0", "torch": "2.13.0", "transformers": "5.27.1"}
EXAMPLES, LAUNCHES = 150, 3
LONG_HUNT = 5000


def beside_torchrun(folder: Path) -> None:
    for module in (distrepro, distrepro_hunts):  # for torchrun's ranks, whose Python has neither
        (folder / module.__name__).symlink_to(module.__path__[0])
    for hunt in distrepro_hunts.HUNTS:
        interpreter = interpreter_for(hunt.package, RELEASES[hunt.package], hunt.requires)
        each, passed = _time_examples(hunt, interpreter)
        launch = statistics.median(
            _launch(hunt, interpreter, options, folder) for options in passed[:LAUNCHES]
        )
        figure = f"{1 / each:.1f} a second against {1 / launch:.2f} ({launch / each:.0f}x)"
        label = f"{hunt.name}: {len(passed)} of {EXAMPLES} passed"
        if hunt.name == "deepspeed":
            show_target(label, figure, "40x", launch / each >= 40)
        else:
            show(label, figure)


def _time_examples(hunt: Hunt, interpreter: Interpreter) -> tuple[float, list[Options]]:
    """Only examples that pass are timed, since one that is refused ends early and would flatter us."""
    with (
        ExampleRunner(hunt, interpreter, None, print) as runner,
        ThreadPoolExecutor(default_width(2)) as threads,
    ):

        def passing(examples: list[Options]) -> list[Options]:
            outcomes = threads.map(lambda options: runner.run(options, HANG_SECONDS), examples)
            return [outcome.options for outcome in outcomes if outcome.kind == "passed"]

        passed = passing([Space(runner.space).draw(str(number)) for number in range(EXAMPLES)])
        began = time.perf_counter()
        passing(passed)
        return (time.perf_counter() - began) / len(passed), passed


def _launch(hunt: Hunt, interpreter: Interpreter, options: Options, folder: Path) -> float:
    script = [
        str(WORKLOADS / "hunt_example.py"),
        hunt.name,
        json.dumps(options),
        tempfile.mkdtemp(dir=folder),
    ]
    command = [interpreter.python, TORCHRUN[0], f"--nproc-per-node={options.get(RANKS, 2)}", *script]
    variables = frameworks.package(hunt.package).variables_for("gloo")
    paths = os.pathsep.join([*interpreter.paths, str(folder)])
    seconds, output = timed(command, folder, PYTHONPATH=paths, **variables)
    if "the example passed" not in output:
        sys.exit(f"an example of {hunt.name} passed in the hunt and not under torchrun: {options}\n{output}")
    return seconds


def over_a_long_hunt(folder: Path) -> None:
    command = [sys.executable, "-m", "distrepro", "hunt", "accelerate", "--versions", RELEASES["accelerate"]]
    command += ["--examples", str(LONG_HUNT), "--seed", "1"]
    samples = []
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as hunt:
        assert hunt.stderr
        supervisor = psutil.Process(hunt.pid)
        for line in hunt.stderr:
            if (progress := re.search(r": (\d+) examples, ", line)) and 500 <= int(
                progress[1]
            ) < LONG_HUNT - 50:
                zygotes = sum(child.memory_info().rss for child in supervisor.children())
                samples.append((int(progress[1]), supervisor.memory_info().rss, zygotes))
    if len(samples) < 2 or hunt.returncode not in (0, 1):
        sys.exit(f"the hunt ended early, with status {hunt.returncode}")
    (early, *before), (late, *after) = samples[0], samples[-1]
    for name, first, last in zip(("distrepro", "its zygotes"), before, after, strict=True):
        figure = f"{first / 2**20:.0f} and {last / 2**20:.0f} MiB"
        show_target(f"{name} after {early:,} and {late:,} examples", figure, "5% more", last <= 1.05 * first)
