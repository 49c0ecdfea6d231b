"""Examples a second, beside one torchrun launch for each; our share of their CPU time; and memory."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
from tools.releases import interpreter_for

import distrepro
import distrepro_hunts
from benchmarks.measuring import TORCHRUN, WORKLOADS, show, show_target, timed
from distrepro import frameworks
from distrepro.hunting.catalog import HuntFile, load_hunts
from distrepro.hunting.example import RANKS, Options
from distrepro.hunting.runner import ExampleRunner
from distrepro.hunting.search import Budget, Findings, Search
from distrepro.hunting.space import Space
from distrepro.hunting.triage import HANG_SECONDS, Triage
from distrepro.ranks.capacity import default_hunt_width
from distrepro.ranks.interpreter import Interpreter

RELEASES = {"deepspeed": "0.20.3", "accelerate": "1.16.0", "torch": "2.13.0", "transformers": "5.27.1"}
RELEASES |= {"jax": "0.12.2", "trl": "1.21.0"}
EXAMPLES, ROUNDS = 80, 3
LONG_HUNT = 5000
MOST_OVERHEAD = 0.15
EMPTY_HUNT = """
from dataclasses import replace
from {module} import HUNT

HUNT = replace(HUNT, run=lambda example: None)
"""


def beside_torchrun(folder: Path) -> None:
    for module in (distrepro, distrepro_hunts):  # for torchrun's ranks, whose Python has neither
        (folder / module.__name__).symlink_to(module.__path__[0])
    for hunt in (each for each in load_hunts().values() if each.framework == "torch"):
        interpreter = interpreter_for(hunt.package, RELEASES[hunt.package], hunt.requires)
        each, launch, passed = _time_examples(hunt, interpreter, folder)
        figure = f"{1 / each:.1f} a second against {1 / launch:.2f} ({launch / each:.0f}x)"
        label = f"{hunt.name}: {passed} of {EXAMPLES} passed"
        if hunt.name == "deepspeed":
            show_target(label, figure, "40x", launch / each >= 40)
        else:
            show(label, figure)


def _time_examples(hunt: HuntFile, interpreter: Interpreter, folder: Path) -> tuple[float, float, int]:
    """Only examples that pass are timed, since one that is refused ends early and would flatter us."""
    with ExampleRunner(hunt, print) as runner:
        runner.load(interpreter)
        passed = _passing(runner, _drawn(runner, EXAMPLES))
        seconds, launches = [], []
        for turn in range(ROUNDS):  # by turns, so that a slow minute on the machine falls on both
            began = time.perf_counter()
            _passing(runner, passed)
            seconds.append((time.perf_counter() - began) / len(passed))
            launches.append(_launch(hunt, interpreter, passed[turn], folder))
        return statistics.median(seconds), statistics.median(launches), len(passed)


def _drawn(runner: ExampleRunner, number: int) -> list[Options]:
    return [Space(runner.space).draw(str(seed)) for seed in range(number)]


def _passing(runner: ExampleRunner, examples: Sequence[Options]) -> list[Options]:
    with ThreadPoolExecutor(default_hunt_width()) as threads:
        outcomes = threads.map(lambda options: runner.run(options, HANG_SECONDS), examples)
        return [outcome.options for outcome in outcomes if outcome.kind == "passed"]


def _launch(hunt: HuntFile, interpreter: Interpreter, options: Options, folder: Path) -> float:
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


def overhead(folder: Path) -> None:
    """The same examples run with the hunt's body and without, on ranks that have the same imports."""
    for hunt in load_hunts().values():
        interpreter = interpreter_for(hunt.package, RELEASES[hunt.package], hunt.requires)
        empty = replace(hunt, module=f"empty_{hunt.name}")
        (folder / f"{empty.module}.py").write_text(EMPTY_HUNT.format(module=hunt.module))
        with ExampleRunner(hunt, print) as real, ExampleRunner(empty, print) as bare:
            real.load(interpreter)
            bare.load(replace(interpreter, paths=(*interpreter.paths, str(folder))))
            passed = _passing(real, _drawn(real, EXAMPLES // 2))
            if len(_passing(bare, passed)) != len(passed):
                sys.exit(f"an example of {hunt.name} failed without its body")
            whole, own = (_processor_seconds(runner, passed) / len(passed) for runner in (real, bare))
        figure = f"{own * 1e3:.0f} of {whole * 1e3:.0f} ms, {own / whole:.0%}"
        label = f"{hunt.name}: {len(passed)} examples"
        show_target(label, figure, f"under {MOST_OVERHEAD:.0%}", own / whole < MOST_OVERHEAD)


def _processor_seconds(runner: ExampleRunner, examples: Sequence[Options]) -> float:
    """The whole machine's, since a rank's own count is gone once it has ended."""
    before = psutil.cpu_times()
    _passing(runner, examples)
    after = psutil.cpu_times()
    return float(after.user + after.system - before.user - before.system)


def over_a_long_hunt(folder: Path) -> None:
    """An example's own memory goes with its ranks, so a cheap hunt shows all that could grow."""
    hunt = HuntFile("sums", "sums_hunt", "torch")
    samples = []

    def sample(findings: Findings) -> None:
        if findings.examples in (LONG_HUNT // 10, LONG_HUNT):
            own = psutil.Process()
            zygotes = sum(child.memory_info().rss for child in own.children())
            samples.append((own.memory_info().rss, zygotes))

    with ExampleRunner(hunt, print) as runner:
        runner.load(Interpreter(sys.executable, (str(WORKLOADS),)))
        search = Search(Triage(Space(runner.space), runner.run), runner.cancel, sample)
        search.run("1", Budget(examples=LONG_HUNT), default_hunt_width())
    counts = ", ".join(f"{number} {kind}" for kind, number in search.findings.counts.most_common())
    show(f"{LONG_HUNT:,} examples in {search.findings.seconds:.0f} s", counts)
    for name, first, last in zip(("distrepro", "its zygotes"), samples[0], samples[-1], strict=True):
        label = f"{name} after {LONG_HUNT // 10:,} and {LONG_HUNT:,} examples"
        show_target(label, f"{first / 2**20:.0f} and {last / 2**20:.0f} MiB", "5% more", last <= 1.05 * first)
