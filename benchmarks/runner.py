"""The cost of a test that does one all-reduce."""

import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import TORCHRUN, WORKLOADS, Timing, median, show, show_target, time_tests, timed

ROUNDS = 3


def beside_other_tools(folder: Path) -> None:
    runs: dict[str, Callable[[], Timing]] = {
        "MultiProcessTestCase": lambda: time_tests(folder, "multi_process_test_case", 3),
        "MultiProcContinuousTest": lambda: time_tests(folder, "multi_proc_continuous_test", 200),
        "torchrun -m pytest": lambda: time_tests(folder, "plain_torchrun", 200, TORCHRUN),
        "torchrun -m pytest, one test": lambda: time_tests(folder, "plain_torchrun", 1, TORCHRUN),
        "torchrun -m pytest, 2,000 tests": lambda: time_tests(folder, "plain_torchrun", 2000, TORCHRUN),
        "shared ranks, 2,000 tests": lambda: time_tests(folder, "distrepro_ranks", 2000, SHARED="1"),
        "fresh ranks": lambda: time_tests(folder, "distrepro_ranks", 200),
        "shared ranks": lambda: time_tests(folder, "distrepro_ranks", 200, SHARED="1"),
        "shared ranks, one test": lambda: time_tests(folder, "distrepro_ranks", 1, SHARED="1"),
    }
    # Round by round, so that a slow minute on the machine falls on all of them.
    rounds = [{name: run() for name, run in runs.items()} for _ in range(ROUNDS)]
    found = {name: median([each[name] for each in rounds]) for name in runs}
    for name, timing in found.items():
        further = f", {timing.each_further * 1000:.1f} ms each further test" if timing.each_further else ""
        show(name, f"{timing.wall:.2f} s in all{further}")
    show("floor: fork, gloo start, all-reduce", f"{_floor(folder, 2, 100) * 1000:.1f} ms")
    ratio = found["MultiProcessTestCase"].each_further / found["fresh ranks"].each_further
    show_target("fresh ranks against MultiProcessTestCase", f"{ratio:.0f}x cheaper", "100x", ratio >= 100)
    for suffix in (", one test", "", ", 2,000 tests"):
        ratio = found[f"shared ranks{suffix}"].wall / found[f"torchrun -m pytest{suffix}"].wall
        show_target(
            f"shared ranks{suffix}: wall time over torchrun's", f"{ratio:.2f}", "1 or less", ratio <= 1
        )


def over_a_long_run(folder: Path) -> None:
    for label, variables in (("fresh", {}), ("shared", {"SHARED": "1"})):
        short = time_tests(folder, "distrepro_ranks", 200, (), **variables)
        long = time_tests(folder, "distrepro_ranks", 2000, (), USAGE="1", **variables)
        each = f"{short.each_further * 1000:.1f} ms and {long.each_further * 1000:.1f} ms"
        show(
            f"{label}: each of 200 tests, and of 2,000",
            f"{each} ({long.each_further / short.each_further:.2f})",
        )
        for name, (early, late) in long.usage.items():
            show(f"{label}: {name} after test 200 and test 1,990", f"{early:.0f} and {late:.0f}")


def over_world_sizes(folder: Path) -> None:
    for size in (2, 4, 8, 16):
        count = 240 // size
        ours = time_tests(folder, "distrepro_ranks", count, RANKS=str(size)).each_further
        floor = _floor(folder, size, count)
        show(
            f"{size} ranks: a test, and the floor",
            f"{ours * 1000:.0f} ms and {floor * 1000:.0f} ms ({ours / floor:.2f})",
        )


def _floor(folder: Path, size: int, count: int) -> float:
    output = timed([sys.executable, str(WORKLOADS / "floor.py"), str(size), str(count)], folder)[1]
    return float(output.split()[-1])
